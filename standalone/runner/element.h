// The element types, written out from their definitions so that the reference shares nothing with CUDA's.
#pragma once

#include <algorithm>
#include <string_view>

#include "json.h"

namespace repro {

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

class Element {
 public:
  const std::string name;
  const int bytes, exponent_bits, fraction_bits;

  // int4 and metadata count in bytes. No tensor is of tf32, which is only rounded to.
  static const Element* find(std::string_view name) {
    static const Element all[] = {{"bf16", 2, 8, 7}, {"fp16", 2, 5, 10}, {"fp32", 4, 8, 23}, {"tf32", 4, 8, 10},
                                  {"fp8", 1, 4, 3},  {"e5m2", 1, 5, 2},  {"int32", 4},       {"int8", 1},
                                  {"bool", 1},       {"int4", 1},        {"metadata", 1}};
    for (const Element& element : all)
      if (element.name == name) return &element;
    return nullptr;
  }

  static const Element& named(const Json& name) {
    if (!find(name.text())) name.refuse("is not a known type");
    return *find(name.text());
  }

  bool is_float() const { return exponent_bits; }

  // The most that rounding changes a normal number by, as a share of it.
  double roundoff() const { return 0.5 / (1 << fraction_bits); }
  double least_normal() const { return least_normal_; }
  double largest() const { return decode(special_bits() - 1); }

  double decode(uint32_t bits) const {
    return bytes < 4 ? values_[bits] : is_float() ? double(bit_cast<float>(bits)) : int32_t(bits);
  }

  // To the nearest even, with no overflow. Adding a large number pushes the extra bits out of a double.
  double round(double value) const {
    const double binade = std::max(bit_cast<double>(bit_cast<uint64_t>(value) & 0x7ffull << 52), least_normal_);
    const double large = binade * roundoff() * 0x3p52;
    return value + large - large;
  }

  // The same, with overflow.
  double cast(double value) const {
    const double size = std::abs(value) < 2 * largest() ? round(std::abs(value)) : std::abs(value);
    return std::copysign(size > largest() ? INFINITY : size, value);
  }

  uint32_t encode(double value) const {
    const double size = round(std::min(std::abs(value), largest()));
    const int exponent = std::ilogb(std::max(size, least_normal_));
    const uint32_t fraction = std::ldexp(size, fraction_bits - exponent);  // its leading one raises the exponent
    return uint32_t(value < 0) << (8 * bytes - 1) | (((exponent + bias() - 1) << fraction_bits) + fraction);
  }

 private:
  Element(const char* name, int bytes, int exponent_bits = 0, int fraction_bits = 0)
      : name(name), bytes(bytes), exponent_bits(exponent_bits), fraction_bits(fraction_bits),
        least_normal_(std::ldexp(1, 1 - bias())) {
    for (uint32_t bits = 0; bytes < 4 && bits < 1u << 8 * bytes; bits++)
      values_.push_back(is_float() ? float_value(bits) : int8_t(bits));
  }

  int bias() const { return (1 << exponent_bits) / 2 - 1; }

  // The least pattern that is not finite. e4m3 has no infinity, and one NaN.
  uint32_t special_bits() const { return exponent_bits == 4 ? 0x7f : ((1u << exponent_bits) - 1) << fraction_bits; }

  double float_value(uint32_t bits) const {
    const uint32_t sign = 1u << (8 * bytes - 1), rest = bits % sign, one = 1u << fraction_bits;
    const int exponent = std::max(rest / one, 1u) - bias();
    const double size = rest < special_bits() ? std::ldexp(rest % one + (rest >= one) * one, exponent - fraction_bits)
                        : rest % one          ? NAN
                                              : INFINITY;
    return bits & sign ? -size : size;
  }

  double least_normal_;
  std::vector<float> values_;
};

}  // namespace repro
