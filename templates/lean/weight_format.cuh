// Turns a quantised weight's codes into MMA operands, in registers. spec/weights.py says what the codes mean.
#pragma once

#include "lean/pairs.cuh"

namespace lean {

enum class Code { int4, int8, fp8 };
enum class Zeros { none, point, offset };

// Scale is void when there are no scales. A GroupSize of zero means one scale for each row.
template <class Element_, Code kCode, class Scale_, int GroupSize, Zeros kZeros>
struct WeightFormat {
  using Element = Element_;
  using Scale = cute::conditional_t<cute::is_void_v<Scale_>, Element, Scale_>;

  static constexpr int kBits = kCode == Code::int4 ? 4 : 8, kGroupSize = GroupSize;
  static constexpr int kSides = cute::is_void_v<Scale_> ? 0 : kZeros == Zeros::none ? 1 : 2;
  // A row's only scale waits for the fp32 sum, which is cheaper and rounds nothing.
  static constexpr bool kScalesSums = kSides && !GroupSize && kZeros != Zeros::offset;

  struct Sides {
    Scale scale, zero;
  };

  // `sides` are the scales and the zeros, as [rows, groups].
  static LEAN_INLINE Sides read_sides(const LeanMatrix* sides, int row, int group) {
    Sides read = {};
    if constexpr (kSides > 0) read.scale = element_of<Scale>(sides[0], row, group);
    if constexpr (kSides > 1) read.zero = element_of<Scale>(sides[1], row, group);
    return read;
  }

  // Dequantises the codes of one row in one group. Each weight is rounded once, and never passes through a
  // value that is larger than both itself and its code, so fp16 overflows only where the weight would.
  class Dequantizer {
    using P = Pairs<Element>;

   public:
    LEAN_INLINE Dequantizer(Sides sides) : sides_(sides) {}

    // Nibbles `index` and `index + 4`, as `pack_int4` pairs them.
    LEAN_INLINE uint32_t nibbles(uint32_t word, int index) const {
      constexpr uint32_t kMinusBias = P::kMagic | 0x00080008 | P::kMinusZero;
      const uint32_t shift = kZeros == Zeros::point ? P::sub(kMinusBias, P::twice(sides_.zero)) : kMinusBias;
      return scaled(P::fma(P::magic_plus_nibbles(word >> 4 * index), P::kOne, shift));
    }

    LEAN_INLINE uint32_t bytes(uint32_t word, int low, int high) const {
      const uint32_t codes = kCode == Code::fp8 ? P::from_e4m3(word, low, high) : P::from_int8(word, low, high);
      return scaled(kZeros == Zeros::point ? P::sub(codes, P::twice(sides_.zero)) : codes);
    }

   private:
    LEAN_INLINE uint32_t scaled(uint32_t codes) const {
      constexpr bool kHasOffset = kZeros == Zeros::offset;
      if constexpr (!kSides || kScalesSums) {
        return codes;
      } else if constexpr (cute::is_same_v<Scale, Element>) {
        return P::fma(codes, P::twice(sides_.scale), kHasOffset ? P::twice(sides_.zero) : P::kMinusZero);
      } else if constexpr (P::kIsBf16 && !kHasOffset) {
        // Two bf16 hold 16 bits of a wider scale, for one more instruction. fp16 lacks the range for this.
        const uint32_t head = P::twice(sides_.scale), tail = P::twice(float(sides_.scale) - P::widen(head).x);
        return P::fma(codes, head, P::mul(codes, tail));
      } else {
        const float2 wide = P::widen(codes);
        const float scale = float(sides_.scale), offset = kHasOffset ? float(sides_.zero) : -0.f;
        return round_pair<Element>(fmaf(wide.x, scale, offset), fmaf(wide.y, scale, offset));
      }
    }

    Sides sides_;
  };
};

}  // namespace lean
