// Turns a quantised weight's codes into MMA operands, in registers. cutlass_backend/spec/formats.py says what the codes mean.
#pragma once

#include "lean/pairs.cuh"

namespace lean {

enum class Code { int4, int8, fp8, dense };  // a dense weight's codes are its elements
enum class Zeros { none, point, offset };

// Scale is void when there are no scales. A GroupSize of zero means one scale for each row.
template <class Element_, Code kCode, class Scale_, int GroupSize, Zeros kZeros>
struct WeightFormat {
  using Element = Element_;
  using Scale = cute::conditional_t<cute::is_void_v<Scale_>, Element, Scale_>;

  static constexpr bool kIsDense = kCode == Code::dense, kIsFloat = kIsDense || kCode == Code::fp8, kIsGrouped = GroupSize > 0;
  static constexpr int kBits = kIsDense ? 16 : kCode == Code::int4 ? 4 : 8, kGroupSize = GroupSize;
  static constexpr int kScaleOperands = cute::is_void_v<Scale_> ? 0 : kZeros == Zeros::none ? 1 : 2;
  // Whether the FMA that removes an integer code's bias can scale it too. Its two constants are powers of two,
  // so they take the scale without rounding it.
  static constexpr bool kScaleIsFree = !kIsFloat && kZeros == Zeros::none && cute::is_same_v<Element, bf16> && cute::is_same_v<Scale, bf16>;
  // Otherwise a scale is best applied to the fp32 accumulators, which is cheaper and rounds nothing. A per-channel one always is.
  static constexpr bool kScaleCanWait = kScaleOperands && kZeros != Zeros::offset;
  static constexpr bool kScalesAccumulators = kScaleCanWait && !GroupSize;

  // For a tile of this depth. A per-channel scale counts as one group in each tile.
  static constexpr __device__ int group_size(int depth) { return kIsGrouped ? GroupSize : depth; }
  static constexpr __device__ int groups_in(int depth) { return (depth + group_size(depth) - 1) / group_size(depth); }

  // An integer becomes a float by taking the low byte of a carrier. fp16's is 1024, whose last bit is worth one.
  // bf16 lacks the bits for that, so its carrier is zero and the integer is a subnormal, in units of 2^-133.
  // No one bf16 can undo that unit, so weights stay 2^kShrink too small until their sum is in fp32.
  // This leaves room for scales up to 2^42, and for weights and sums down to 2^-78.
  using P = Pairs<Element>;
  static constexpr uint32_t kCarrier = P::kIsBf16 ? 0 : P::power_of_two(10);
  static constexpr int kShrink = P::kIsBf16 && !kIsFloat ? 48 : 0;
  static constexpr float kUnshrink = 1ull << kShrink;

  struct ScaleAndZero {
    Scale scale, zero;
  };

  // A per-channel scale and zero point. Grouped ones are read along with their codes.
  static LEAN_INLINE ScaleAndZero read_scales(const LeanMatrix* scales, int row, int batch = 0) {
    ScaleAndZero read = {};
    if constexpr (!GroupSize && kScaleOperands > 0) read.scale = element_of<Scale>(scales[0], row, 0, batch);
    if constexpr (!GroupSize && kScaleOperands > 1) read.zero = element_of<Scale>(scales[1], row, 0, batch);
    return read;
  }

  // What an accumulator must still be multiplied by.
  static LEAN_INLINE float accumulator_scale(ScaleAndZero row) { return (kScalesAccumulators ? float(row.scale) : 1.f) * kUnshrink; }

  // Dequantises the codes of one row in one group. Each weight is rounded once, and never passes through a
  // value that is larger than both itself and its code, so fp16 overflows only where the weight would.
  template <bool Scales = kScaleOperands && !kScalesAccumulators>
  class Dequantizer {
   public:
    LEAN_INLINE Dequantizer(ScaleAndZero scales) : scales_(scales) {}

    // Nibbles `index` and `index + 4`, as `pack_int4` pairs them. Odd ones stay where they are, worth 16 times more.
    LEAN_INLINE uint32_t nibbles(uint32_t word, int index) const {
      const int place = index % 2 * 4;
      return from_integers(and_or(word >> index / 2 * 8, 0x000f000f << place, kCarrier), place);
    }

    LEAN_INLINE uint32_t bytes(uint32_t word, int low, int high) const {
      if constexpr (kIsFloat) return scaled(P::from_e4m3(word, low, high));
      else return from_integers(__byte_perm(word ^ 0x80808080, kCarrier, 0x5050 | high << 8 | low), 0);
    }

   private:
    // The low byte of each half holds a code plus 2^(kBits - 1), shifted left by `place`.
    LEAN_INLINE uint32_t from_integers(uint32_t carried, int place) const {
      const uint32_t unit = P::power_of_two((P::kIsBf16 ? 133 : 0) - place - kShrink);
      uint32_t shift = P::power_of_two(kBits - 1 - kShrink) | P::kMinusZero;
      if constexpr (!P::kIsBf16) shift = (P::power_of_two(10 - place) | P::kMinusZero) + (0x00010001 << (kBits - 1 + place));
      if constexpr (kZeros == Zeros::point) shift = P::fma(P::twice(scales_.zero), P::power_of_two(-kShrink) | P::kMinusZero, shift);
      return kScaleIsFree ? P::fma(carried, scaled(unit), scaled(shift)) : scaled(P::fma(carried, unit, shift));
    }

    LEAN_INLINE uint32_t scaled(uint32_t codes) const {
      constexpr bool kHasOffset = kZeros == Zeros::offset;
      if constexpr (!Scales) {
        return codes;
      } else if constexpr (cute::is_same_v<Scale, Element>) {
        const uint32_t offset = kHasOffset ? P::mul(P::twice(scales_.zero), P::power_of_two(-kShrink)) : P::kMinusZero;
        return P::fma(codes, P::twice(scales_.scale), offset);
      } else if constexpr (P::kIsBf16 && !kHasOffset) {
        // Two bf16 hold 16 bits of a wider scale, for one more instruction. fp16 lacks the range for this.
        const uint32_t high = P::twice(scales_.scale), low = P::twice(float(scales_.scale) - P::widen(high).x);
        return P::fma(codes, high, P::mul(codes, low));
      } else {
        const float2 wide = P::widen(codes);
        const float scale = float(scales_.scale), offset = kHasOffset ? float(scales_.zero) / kUnshrink : -0.f;
        return round_pair<Element>(fmaf(wide.x, scale, offset), fmaf(wide.y, scale, offset));
      }
    }

    ScaleAndZero scales_;
  };
};

}  // namespace lean
