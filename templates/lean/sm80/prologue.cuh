// The decode kernel's prologue: a residual add, an RMSNorm and quantising, applied to a tile's tokens in shared memory.
#pragma once

#include "lean/norm.cuh"

namespace lean {

// With no steps, it does nothing.
template <int Cols, int Warps, class Format, class Steps, bool = Steps::kExists>
struct Prologue {
  LEAN_INLINE Prologue(const LeanDecodeParams&, const LeanPrologueParams&, int, int) {}
  LEAN_INLINE void prefetch() const {}
  LEAN_INLINE void start() {}
  LEAN_INLINE void finish(float, bool) {}
  template <int Folds, class Registers>
  LEAN_INLINE void read(int, Registers&) const {}
  LEAN_INLINE float scale_of(int) const { return 1; }
};

// Every CTA makes its own copy. The warps are divided among the tokens, and a thread keeps to the same vectors of
// eight values in every pass, so only a sum or a maximum over a token needs a barrier.
template <int Cols, int Warps, class Format, class Steps>
class Prologue<Cols, Warps, Format, Steps, true> {
  using Element = typename Format::Element;
  using P = Pairs<Element>;
  static constexpr int kLaneVectors = 16 / Format::kBits, kStepVectors = 4 * kLaneVectors, kBatch = 2;
  static_assert(Cols <= Warps);

  struct alignas(16) Shared {
    float squares[Warps];
    uint32_t largest[Warps];  // the bits of magnitudes, which order as they do, with NaN last
    float scales[Cols];
  };

 public:
  LEAN_INLINE Prologue(const LeanDecodeParams& params, const LeanPrologueParams& own, int first_token, int warp)
      : params_(params), own_(own), first_token_(first_token), count_(min(Cols, params.cols - first_token)), warp_(warp) {
    log_warps_ = __clz(count_ - 1) - __clz(Warps - 1);
    const int lane = lane_index();
    lane_offset_ = min(lane / 4 % Cols, count_ - 1) * own.token_bytes + (lane / 4 / Cols * 4 + lane % 4) * sizeof(Words);
  }

  LEAN_INLINE void prefetch() const { Steps::prefetch_weight(own_, vectors()); }

  // Issues the first loads, which should not queue behind those of the GEMM's weight.
  LEAN_INLINE void start() { fetch(first_vector()); }

  // One CTA of all that have these tokens `stores_sum`.
  LEAN_INLINE void finish(float eps, bool stores_sum) {
    float squares = 0;
    uint32_t largest = 0;
    _Pragma("unroll 1") for (int first = first_vector(); first < vectors(); fetch(first += kBatch * vector_step()))
      LEAN_UNROLL for (int i = 0; i < kBatch; i++) {
        const int v = first + i * vector_step();
        if (v >= vectors()) break;
        const Words x = Steps::with_residual(batch_[i].x, batch_[i].residual);
        Steps::add_squares(x, squares);
        staged(token(), v) = x;
        if (Steps::kHasWeight && token() == 0) staged(count_, v) = batch_[i].weight;
        if (Steps::kAddsResidual && stores_sum) Steps::vectors_of(own_.sum, first_token_ + token())[v] = x;
        if constexpr (!Steps::kNormalizes) largest = largest_with(largest, x);
      }
    if (const int v = vectors() + first_vector(); v < vectors() + -unsigned(vectors()) % kStepVectors) staged(token(), v) = {};  // the rest of a last step

    if constexpr (Steps::kNormalizes) {
      squares = over_warps(shared().squares, Steps::over_warp(squares), [](float x, float y) { return x + y; });
      const float factor = Steps::factor(squares, params_.depth, eps);
      update([&](Words x, int v) {
        x = Steps::normalized(x, Steps::kHasWeight ? staged(count_, v) : Words{}, factor);
        largest = largest_with(largest, x);
        return x;
      });
    }
    if constexpr (Steps::kQuantizes) quantize(largest);
    __syncthreads();
  }

  // A lane's share of the step that starts at `k`, for Stream's folds. Columns with no token of their own repeat the last.
  template <int Folds, int Loads>
  LEAN_INLINE void read(int k, Words (&tokens)[1][Loads]) const {
    LEAN_UNROLL for (int i = 0; i < Loads; i++) tokens[0][i] = reinterpret_cast<const Words*>(rows() + 2 * k + lane_offset_)[4 * Folds * i];
  }

  LEAN_INLINE float scale_of(int token) const { return Steps::kQuantizes ? shared().scales[token] : 1.f; }

 private:
  static LEAN_INLINE Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // The tokens, and then the norm's weight.
  static LEAN_INLINE char* rows() {
    extern __shared__ __align__(16) char memory[];
    return memory;
  }

  // Within a step, the vectors that a quad reads together are adjacent. Tokens are 64 bytes apart modulo the banks.
  LEAN_INLINE Words& staged(int row, unsigned v) const {
    const unsigned within = v % kStepVectors;
    return reinterpret_cast<Words*>(rows() + row * own_.token_bytes)[v - within + within % kLaneVectors * 4 + within / kLaneVectors];
  }

  LEAN_INLINE int token() const { return warp_ >> log_warps_; }
  LEAN_INLINE int vectors() const { return unsigned(params_.depth) / 8; }
  LEAN_INLINE int vector_step() const { return 32 << log_warps_; }
  LEAN_INLINE int first_vector() const { return token() < count_ ? threadIdx.x & (vector_step() - 1) : 1 << 30; }

  LEAN_INLINE void fetch(int first) {
    LEAN_UNROLL for (int i = 0; i < kBatch; i++) {
      const int v = first + i * vector_step();
      if (v >= vectors()) break;
      batch_[i].x = Steps::vectors_of(params_.activations, first_token_ + token())[v];
      if constexpr (Steps::kAddsResidual) batch_[i].residual = Steps::vectors_of(own_.residual, first_token_ + token())[v];
      if (Steps::kHasWeight && token() == 0) batch_[i].weight = Steps::vectors_of(own_.norm_weight, 0)[v];
    }
  }

  template <class Change>
  LEAN_INLINE void update(Change change) const {
    _Pragma("unroll 1") for (int v = first_vector(); v < vectors(); v += vector_step()) staged(token(), v) = change(staged(token(), v), v);
  }

  // Combines a value from each of this token's warps.
  template <class T, class Combine>
  LEAN_INLINE T over_warps(T (&slots)[Warps], T own, Combine combine) const {
    if (lane_index() == 0) slots[warp_] = own;
    __syncthreads();
    T total = 0;
    LEAN_UNROLL for (int warp = 0; warp < Warps; warp++) total = combine(total, warp >> log_warps_ == token() ? slots[warp] : 0);
    return total;
  }

  // In the upper half of the result.
  static LEAN_INLINE uint32_t largest_with(uint32_t largest, Words x) {
    LEAN_UNROLL for (int j = 0; j < 4; j++) largest = max(largest, max(x.at[j] & 0x7fff0000, x.at[j] << 16 & 0x7fff0000));
    return largest;
  }

  // The codes stay in 16 bits, where they are exact, and the scales are applied to the accumulators.
  LEAN_INLINE void quantize(uint32_t largest) const {
    constexpr bool kIsFp8 = Format::kIsFloat;
    largest = over_warps(shared().largest, __reduce_max_sync(~0u, largest), [](uint32_t x, uint32_t y) { return max(x, y); });
    const float scale = pointwise::max_nan(P::widen(largest).y * float(1. / (kIsFp8 ? 448 : 127)), 0x1p-126f), reciprocal = __frcp_rn(scale);
    if (first_vector() == 0) shared().scales[token()] = scale;
    update([&](Words x, int) {
      LEAN_UNROLL for (int j = 0; j < 4; j++) {
        const float2 wide = P::widen(x.at[j]);
        const float low = __fmul_rn(wide.x, reciprocal), high = __fmul_rn(wide.y, reciprocal);
        if constexpr (kIsFp8) {
          uint16_t codes;
          asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
          x.at[j] = P::from_e4m3(codes, 0, 1);
        } else {
          x.at[j] = round_pair<Element>(rintf(low), rintf(high));
        }
      }
      return x;
    });
  }

  const LeanDecodeParams& params_;
  const LeanPrologueParams& own_;
  int first_token_, count_, warp_, lane_offset_;
  int log_warps_;  // each token has 2^log_warps_ warps
  struct {
    Words x, residual, weight;
  } batch_[kBatch];  // loads in flight
};

}  // namespace lean
