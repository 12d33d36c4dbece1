// The steps of a prologue, and an RMSNorm as a kernel of its own. cutlass_backend/spec/prologue.py defines their roundings.
#pragma once

#include "lean/pairs.cuh"
#include "pointwise.cuh"

namespace lean {

enum class NormWeight { none, after_rounding, before_rounding, plus_one };

template <class Element, bool AddsResidual, bool Normalizes, NormWeight Weight, bool Quantizes>
struct PrologueSteps {
  static constexpr bool kAddsResidual = AddsResidual, kNormalizes = Normalizes, kQuantizes = Quantizes;
  static constexpr bool kHasWeight = Weight != NormWeight::none, kExists = Normalizes || Quantizes;
  using P = Pairs<Element>;

  static LEAN_INLINE Words with_residual(Words x, Words residual) {
    if constexpr (AddsResidual)
      LEAN_UNROLL for (int j = 0; j < 4; j++) x.at[j] = P::fma(x.at[j], P::kOne, residual.at[j]);
    return x;
  }

  static LEAN_INLINE void add_squares(Words x, float& squares) {
    LEAN_UNROLL for (int j = 0; j < 4; j++) {
      const float2 wide = P::widen(x.at[j]);
      squares = fmaf(wide.x, wide.x, fmaf(wide.y, wide.y, squares));
    }
  }

  static LEAN_INLINE float over_warp(float squares) {
    LEAN_UNROLL for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
    return squares;
  }

  static LEAN_INLINE float factor(float squares, int depth, float eps) { return pointwise::rsqrt_approx(__fdividef(squares, depth) + eps); }

  static LEAN_INLINE Words normalized(Words x, Words weight, float factor) {
    LEAN_UNROLL for (int j = 0; j < 4; j++) {
      float2 y = P::widen(x.at[j]);
      y = {y.x * factor, y.y * factor};
      if constexpr (Weight == NormWeight::before_rounding || Weight == NormWeight::plus_one) {
        const float2 w = P::widen(weight.at[j]);
        y = Weight == NormWeight::plus_one ? float2{y.x * (1 + w.x), y.y * (1 + w.y)} : float2{y.x * w.x, y.y * w.y};
      }
      x.at[j] = round_pair<Element>(y.x, y.y);
      if constexpr (Weight == NormWeight::after_rounding) x.at[j] = P::mul(x.at[j], weight.at[j]);
    }
    return x;
  }

  // A token's values, eight at a time.
  static LEAN_INLINE Words* vectors_of(const LeanMatrix& matrix, int token) {
    return reinterpret_cast<Words*>(static_cast<Element*>(matrix.data) + token * matrix.col_stride);
  }

  // The norm's weight comes from DRAM. A prefetch delivers no value, so it need not wait for the previous kernel.
  static LEAN_INLINE void prefetch_weight(const LeanPrologueParams& params, int vectors) {
    if (kHasWeight && 8 * threadIdx.x < vectors) asm volatile("prefetch.global.L2 [%0];" :: "l"(vectors_of(params.norm_weight, 0) + 8 * threadIdx.x));
  }
};

// Runs just before its GEMM, with a CTA for each token. Unlike Inductor's kernel, it lets the launches on both sides overlap.
template <class Steps>
class SeparateNorm {
  static constexpr int kWarps = LEAN_NORM_THREADS / 32;
  static constexpr int kHeld = 2;  // vectors that a thread keeps in registers; it reads any later ones twice

  struct Loaded {
    Words x, residual, weight;

    LEAN_INLINE Words sum() const { return Steps::with_residual(x, residual); }
  };

 public:
  static LEAN_INLINE void run(const LeanNormParams& params, float eps) {
    const int vectors = unsigned(params.depth) / 8, first_unheld = threadIdx.x + kHeld * LEAN_NORM_THREADS;
    if (blockIdx.x == 0) Steps::prefetch_weight(params.prologue, vectors);
    let_next_kernel_start();
    wait_for_previous_kernel();

    Loaded held[kHeld] = {};
    LEAN_UNROLL for (int i = 0; i < kHeld; i++)
      if (const int v = threadIdx.x + i * LEAN_NORM_THREADS; v < vectors) held[i] = load(params, v);
    float squares = 0;
    LEAN_UNROLL for (int i = 0; i < kHeld; i++) Steps::add_squares(held[i].sum(), squares);
    _Pragma("unroll 1") for (int v = first_unheld; v < vectors; v += LEAN_NORM_THREADS) Steps::add_squares(load(params, v).sum(), squares);

    __shared__ float of_warps[kWarps];
    squares = Steps::over_warp(squares);
    if (lane_index() == 0) of_warps[threadIdx.x / 32] = squares;
    __syncthreads();
    float total = 0;
    LEAN_UNROLL for (int warp = 0; warp < kWarps; warp++) total += of_warps[warp];
    const float factor = Steps::factor(total, params.depth, eps);

    LEAN_UNROLL for (int i = 0; i < kHeld; i++)
      if (const int v = threadIdx.x + i * LEAN_NORM_THREADS; v < vectors) store(params, v, held[i], factor);
    _Pragma("unroll 1") for (int v = first_unheld; v < vectors; v += LEAN_NORM_THREADS) store(params, v, load(params, v), factor);
  }

 private:
  static LEAN_INLINE Loaded load(const LeanNormParams& params, int v) {
    Loaded loaded = {Steps::vectors_of(params.activations, blockIdx.x)[v]};
    if constexpr (Steps::kHasWeight) loaded.weight = Steps::vectors_of(params.prologue.norm_weight, 0)[v];
    if constexpr (Steps::kAddsResidual) loaded.residual = Steps::vectors_of(params.prologue.residual, blockIdx.x)[v];
    return loaded;
  }

  static LEAN_INLINE void store(const LeanNormParams& params, int v, Loaded loaded, float factor) {
    Steps::vectors_of(params.normalized, blockIdx.x)[v] = Steps::normalized(loaded.sum(), loaded.weight, factor);
    if constexpr (Steps::kAddsResidual) Steps::vectors_of(params.prologue.sum, blockIdx.x)[v] = loaded.sum();
  }
};

}  // namespace lean
