// The mixed kernel for a few tokens, on any arch from sm80 up. Codes go from global memory straight to
// registers, and a CTA's warps divide K, so that even a small weight keeps many loads in flight.
#pragma once

#include "lean/weight_format.cuh"
#include "pointwise.cuh"

#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/integer_sequence.hpp>

namespace lean {

// A CTA computes Rows of the weight by Cols tokens. A step is 64 bytes of each row, 16 for each lane of a quad.
// That is not the order of K which the MMA assumes, but the activations are read in the same one.
template <int Rows, int Cols, int Warps, int Batch, class Format, class Expression, class... Inputs>
class Decode {
  using Element = typename Format::Element;
  using Sides = typename Format::Sides;
  using Mma = cute::conditional_t<cute::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;

  static constexpr int kThreadRows = Rows / 8, kThreadCols = Cols / 8;
  static constexpr int kLaneDepth = 128 / Format::kBits, kStepDepth = 4 * kLaneDepth;
  static constexpr int kThreads = 32 * Warps, kOutputs = (Rows * Cols + kThreads - 1) / kThreads;
#ifdef EXP_PREFETCH
  static constexpr int kPrefetchedBytes = EXP_PREFETCH * 1024 / Rows;
#else
  static constexpr int kPrefetchedBytes = 32 * 1024 / Rows;  // of each row
#endif

  using Accumulators = float[Rows / 16][kThreadCols][4];

  struct alignas(16) Words {
    uint32_t at[4];
  };

  // What a thread holds of the weight for one step.
  struct Step {
    Words codes[kThreadRows];
    Sides sides[kThreadRows];
  };

  // An output's scale and epilogue inputs, read ahead of the mainloop.
  struct Extras {
    float scale, inputs[sizeof...(Inputs) + 1];
  };

 public:
  static LEAN_INLINE void run(const LeanDecodeParams& params) {
    const Coord origin = {int(blockIdx.x / params.tiles_across * Rows), int(blockIdx.x % params.tiles_across * Cols)};
    const int warp = warp_index();
#ifndef EXP_LATE
    let_next_kernel_start();
#endif
    prefetch_weight(params, origin.row);
    const Decode thread(params, origin);
    wait_for_previous_kernel();

    constexpr auto kInputs = cute::make_index_sequence<sizeof...(Inputs)>{};
    Extras extras[kOutputs];
    LEAN_UNROLL for (int i = 0; i < kOutputs; i++) extras[i] = read_extras(params, origin, output_of_thread(i), kInputs);

    Accumulators acc = {};
    const int whole_steps = params.depth / kStepDepth;
    int step = warp;
    _Pragma("unroll 1") for (; step + (Batch - 1) * Warps < whole_steps; step += Batch * Warps) {
      Step batch[Batch];
      LEAN_UNROLL for (int i = 0; i < Batch; i++) batch[i] = thread.template fetch<false>(step + i * Warps);
      LEAN_UNROLL for (int i = 0; i < Batch; i++) thread.template multiply<false>(batch[i], step + i * Warps, acc);
    }
    _Pragma("unroll 1") for (; step * kStepDepth < params.depth; step += Warps)
      thread.template multiply<true>(thread.template fetch<true>(step), step, acc);
#ifdef EXP_LATE
    let_next_kernel_start();
#endif

    __shared__ float partial[Warps][Cols][Rows + 4];  // the padding spreads a quad's columns over the banks
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++)
      LEAN_UNROLL for (int c = 0; c < 2 * kThreadCols; c++)
        partial[warp][c / 2 * 8 + lane_index() % 4 * 2 + c % 2][8 * r + lane_index() / 4] = acc[r / 2][c / 2][r % 2 * 2 + c % 2];
    __syncthreads();

    LEAN_UNROLL for (int i = 0; i < kOutputs; i++) {
      const Coord at = output_of_thread(i);
      if (at.col >= Cols || origin.row + at.row >= params.rows || origin.col + at.col >= params.cols) continue;
      float sum = 0;
      LEAN_UNROLL for (int from = 0; from < Warps; from++) sum += partial[from][at.col][at.row];
      write(params.out, {origin.row + at.row, origin.col + at.col}, sum, extras[i], kInputs);
    }
  }

 private:
  // Rows and tokens past the edge repeat the last one.
  LEAN_INLINE Decode(const LeanDecodeParams& params, Coord origin) : params_(params) {
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) rows_[r] = min(origin.row + 8 * r + lane_index() / 4, params.rows - 1);
    LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) cols_[c] = min(origin.col + 8 * c + lane_index() / 4, params.cols - 1);
  }

  // Safe ahead of the wait, as in sm90/gemm.cuh: a prefetch delivers no value.
  static LEAN_INLINE void prefetch_weight(const LeanDecodeParams& params, int first_row) {
#if __CUDA_ARCH__ >= 900
    const int row = first_row + threadIdx.x, bytes = min(params.depth / kLaneDepth * 16, kPrefetchedBytes);
    if (threadIdx.x < Rows && row < params.rows && bytes)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(codes_of(params, row)), "r"(bytes) : "memory");
#endif
  }

  static LEAN_INLINE const char* codes_of(const LeanDecodeParams& params, int row) {
    return static_cast<const char*>(params.codes.data) + row * params.codes.row_stride;
  }

  static LEAN_INLINE int first_k(int step) { return step * kStepDepth + lane_index() % 4 * kLaneDepth; }

  // Sixteen bytes, of which those past `count` read as zero when the step is ragged.
  template <bool Ragged, bool Streams>
  static LEAN_INLINE Words load(const void* from, int count) {
    Words words = {};
    uint32_t* w = words.at;
    if (Ragged && count <= 0) return words;
    if constexpr (Streams) {
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
    } else {
      words = *static_cast<const Words*>(from);
    }
    if (Ragged && count < 16)
      LEAN_UNROLL for (int i = 0; i < 4; i++) w[i] &= __funnelshift_lc(~0u, 0, 8 * max(count - 4 * i, 0));
    return words;
  }

  template <bool Ragged>
  LEAN_INLINE Step fetch(int step) const {
    const unsigned k = first_k(step);
    const int group = Format::kGroupSize ? (Ragged ? min(k, params_.depth - 1) : k) / max(Format::kGroupSize, 1) : 0;
    const int left = params_.depth - k, bytes_left = Format::kBits == 8 ? left : left > 0 ? 16 : 0;
    Step fetched;
    LEAN_UNROLL for (int r = 0; r < kThreadRows; r++) {
      fetched.codes[r] = load<Ragged, true>(codes_of(params_, rows_[r]) + k / kLaneDepth * 16, bytes_left);
      fetched.sides[r] = Format::read_sides(params_.sides, rows_[r], group);
    }
    return fetched;
  }

  // Pair `index` of a lane's codes, counting along K.
  static LEAN_INLINE uint32_t pair(const Step& step, int r, int index) {
    const typename Format::Dequantizer dequantize(step.sides[r]);
    if constexpr (Format::kBits == 4) return dequantize.nibbles(step.codes[r].at[index % 4], index / 4);
    else return dequantize.bytes(step.codes[r].at[index / 2], index % 2 * 2, index % 2 * 2 + 1);
  }

  template <bool Ragged>
  LEAN_INLINE void multiply(const Step& fetched, int step, Accumulators& acc) const {
    Words x[kLaneDepth / 8][kThreadCols];
    LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
      const Element* token = static_cast<const Element*>(params_.activations.data) + cols_[c] * params_.activations.col_stride;
      LEAN_UNROLL for (int i = 0; i < kLaneDepth / 8; i++) {
        const int k = first_k(step) + 8 * i;
        x[i][c] = load<Ragged, false>(token + k, 2 * min(params_.depth - k, 8));
      }
    }
    LEAN_UNROLL for (int p = 0; p < kLaneDepth / 2; p += 2)
      LEAN_UNROLL for (int r = 0; r < kThreadRows; r += 2) {
        const uint32_t w[] = {pair(fetched, r, p), pair(fetched, r + 1, p), pair(fetched, r, p + 1), pair(fetched, r + 1, p + 1)};
        LEAN_UNROLL for (int c = 0; c < kThreadCols; c++) {
          const uint32_t* b = x[p / 4][c].at + p % 4;
          float* d = acc[r / 2][c];
          Mma::fma(d[0], d[1], d[2], d[3], w[0], w[1], w[2], w[3], b[0], b[1], d[0], d[1], d[2], d[3]);
        }
      }
  }

  static LEAN_INLINE Coord output_of_thread(int i) {
    const unsigned index = threadIdx.x + i * kThreads;
    return {int(index % Rows), int(index / Rows)};
  }

  template <size_t... I>
  static LEAN_INLINE Extras read_extras(const LeanDecodeParams& params, Coord origin, Coord at, cute::index_sequence<I...>) {
    const int row = min(origin.row + at.row, params.rows - 1), col = min(origin.col + at.col, params.cols - 1);
    const float scale = Format::kScalesSums ? float(Format::read_sides(params.sides, row, 0).scale) : 1.f;
    return {scale, {float(element_of<Inputs>(params.inputs[I], row, col))...}};
  }

  template <size_t... I>
  static LEAN_INLINE void write(const LeanMatrix& out, Coord at, float sum, const Extras& extras, cute::index_sequence<I...>) {
    const float value = Expression::evaluate(sum * extras.scale, extras.inputs[I]...);
    static_cast<uint16_t*>(out.data)[at.row * out.row_stride + at.col * out.col_stride] = round_pair<Element>(value, 0.f);
  }

  const LeanDecodeParams& params_;
  int rows_[kThreadRows], cols_[kThreadCols];
};

}  // namespace lean
