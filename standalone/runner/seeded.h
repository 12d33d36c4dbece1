// Valid random operands, distributed as the tuner's are, since a GPU's clock depends on the bits that it moves.
// They are the same on every host, whatever its C library and its number of cores.
#pragma once

#include "parallel.h"
#include "tensor.h"

namespace repro {

// SplitMix64, by Steele, Lea and Flood.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  Random fork(uint64_t index) const { return Random(Random(Random(*this).next() + index).next()); }

  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  // A sum of twelve uniform numbers is close enough.
  double normal() {
    double sum = -6;
    for (int i = 0; i < 12; i++) sum += (next() >> 32) * 0x1p-32;
    return sum;
  }

 private:
  uint64_t state_;
};

inline uint32_t draw(const Element& element, double spread, double whole_up_to, Random& random) {
  if (element.is_float()) {
    const double value = spread * random.normal();
    return element.encode(whole_up_to ? std::clamp(std::nearbyint(value), -whole_up_to, whole_up_to) : value);
  }
  if (element.name == "bool") return random.next() & 1;
  if (element.name != "metadata") return random.next() & 0xff;
  // A nibble holds two of four places, in ascending order. Any other value is illegal.
  const uint32_t pairs[] = {0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110};
  const uint32_t low = pairs[random.next() % 6];
  return low | pairs[random.next() % 6] << 4;
}

// Picking from a pool of values is many times faster than drawing each, which counts at billions of elements.
inline void fill(Tensor& tensor, const Json& description, Random random) {
  const double spread = description["spread"].number(), whole_up_to = description["whole_up_to"].integer();
  std::vector<uint32_t> pool(1 << 16);
  for (uint32_t& bits : pool) bits = draw(tensor.element, spread, whole_up_to, random);

  parallel_for(tensor.lines(), [&](int64_t line) {
    Random own = random.fork(line);
    const int64_t width = tensor.width(), bytes = tensor.element.bytes;
    std::vector<uint8_t> values(width * bytes + sizeof(uint32_t));
    for (int64_t i = 0; i < width; i++) memcpy(&values[i * bytes], &pool[own.next() % (1 << 16)], sizeof(uint32_t));
    tensor.set_line(line, values.data());
  });
}

}  // namespace repro
