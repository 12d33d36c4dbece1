// Arithmetic on two 16-bit floats in one register, and exact conversions to them from narrower codes.
#pragma once

#include "lean/common.cuh"

namespace lean {

struct alignas(16) Words {
  uint32_t at[4];
};

template <class Element>
struct Pairs {
  static constexpr bool kIsBf16 = cute::is_same_v<Element, bf16>;
  static constexpr uint32_t kMinusZero = 0x80008000, kOne = kIsBf16 ? 0x3f803f80 : 0x3c003c00;

  static constexpr uint32_t power_of_two(int exponent) { return kOne + exponent * (kIsBf16 ? 0x00800080 : 0x04000400); }

  // The only bf16 arithmetic that sm80 has, and as fast as any.
  static LEAN_INLINE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    if constexpr (kIsBf16)
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    else
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }
  static LEAN_INLINE uint32_t mul(uint32_t a, uint32_t b) { return fma(a, b, kMinusZero); }

  static LEAN_INLINE float2 widen(uint32_t pair) {
    if constexpr (kIsBf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    return {float(fp16::bitcast(uint16_t(pair))), float(fp16::bitcast(uint16_t(pair >> 16)))};
  }

  template <class Number>
  static LEAN_INLINE uint32_t twice(Number value) {
    if constexpr (cute::is_same_v<Number, Element>) {
      uint32_t pair;
      asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(value.raw()));
      return pair;
    } else {
      return round_pair<Element>(float(value), float(value));
    }
  }

  // Bytes `low` and `high` of a word.
  static LEAN_INLINE uint32_t from_e4m3(uint32_t word, int low, int high) {
#if __CUDA_ARCH__ >= 890
    const uint16_t bytes = high == 1 ? word : __byte_perm(word, 0, high << 4 | low);
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
    if constexpr (!kIsBf16) return halves;
    const float2 wide = Pairs<fp16>::widen(halves);
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
#else
    // Move the fields into place, and fix the exponent's bias by 2^120 or 2^8.
    const uint32_t spread = __byte_perm(word, 0, 0x0404 | high << 12 | low << 4);
    const uint32_t fields = spread & kMinusZero | (spread & 0x7f007f00) >> (kIsBf16 ? 4 : 1);
    const uint32_t value = mul(fields, kIsBf16 ? 0x7b807b80 : 0x5c005c00);
    // The code for NaN has become 480. This factor overflows it but not 448, and infinity times zero is NaN.
    return fma(mul(value, kIsBf16 ? 0x7b0c7b0c : 0x58605860), 0, value);
#endif
  }
};

// (word & mask) | bits. Written that way with two constants, it would take two instructions.
LEAN_INLINE uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

}  // namespace lean
