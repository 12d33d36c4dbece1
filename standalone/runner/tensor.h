// Matrices on the host: their element types, their layout, and the random values that fill them.
#pragma once

#include <algorithm>
#include <numeric>
#include <string_view>

#include "json.h"
#include "support.h"

namespace repro {

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Element types are written out from their definitions, so that the reference shares no code with CUDA.
class Element {
 public:
  const std::string name;
  const int bytes, exponent_bits, fraction_bits;

  // Tensors of int4 codes and of 2:4 metadata are described as bytes. tf32 is only rounded to, and no tensor has it.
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

  // Rounds to nearest even, with no overflow. Adding a large number pushes the extra bits out of a double.
  double round(double value) const {
    const double binade = std::max(bit_cast<double>(bit_cast<uint64_t>(value) & 0x7ffull << 52), least_normal_);
    const double large = binade * roundoff() * 0x3p52;
    return value + large - large;
  }

  // Rounds to nearest even, and overflows to infinity.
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

  // The smallest bit pattern that is not finite. e4m3 has no infinity, and one NaN.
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

// Every byte that is not an element holds this: the guard bands, and padding between rows or columns. It is NaN in
// every float type.
constexpr uint8_t kPoison = 0xff;
constexpr size_t kGuardBytes = 256 << 10;

// A matrix or a batch of them, laid out byte for byte as it will be on the GPU.
class Tensor {
 public:
  const std::string name;
  const Element& element;
  const int64_t rows, cols, row_stride, col_stride;
  const int64_t batches, batch_stride;  // the stride is zero for a matrix that all batches share
  const size_t start;          // of the first element in the image
  std::vector<uint8_t> image;  // a guard band, the elements, and another guard band

  explicit Tensor(const Json& description)
      : name(description["name"].text()), element(Element::named(description["type"])),
        rows(description["shape"].at(0).integer(1, INT32_MAX)), cols(description["shape"].at(1).integer(1)),
        row_stride(description["strides"].at(0).integer()), col_stride(description["strides"].at(1).integer()),
        batches(description.find("batches") ? description["batches"].integer(1, INT32_MAX) : 1),
        batch_stride(batches > 1 ? description["batch_stride"].integer(1) : 0),
        start(kGuardBytes + description["misalignment"].integer(0, kGuardBytes)) {
    const double last = double(batches - 1) * batch_stride + double(rows - 1) * row_stride + double(cols - 1) * col_stride;
    const double bytes = (last + 1) * element.bytes;
    const double memory = double(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    if (bytes > memory) description.refuse(format("needs %.0f GB, and this host has %.0f", bytes / 1e9, memory / 1e9));
    image.assign(start + span_bytes() + kGuardBytes, kPoison);
  }

  // Whether its name, without any number at the end, is `kind`, such as "b" or "input".
  bool is(const std::string& kind) const { return name.substr(0, name.find_first_of("_0123456789")) == kind; }

  bool is_written() const { return is("store") || is("sum"); }

  size_t span_bytes() const { return offset(rows - 1, cols - 1, batches - 1) - start + element.bytes; }
  size_t value_bytes() const { return batches * rows * cols * element.bytes; }

  uint32_t bits(int64_t row, int64_t col, int64_t batch = 0) const {
    const uint8_t* at = &image[offset(row, col, batch)];
    uint32_t bits = 0;
    element.bytes == 2 ? memcpy(&bits, at, 2) : element.bytes == 1 ? memcpy(&bits, at, 1) : memcpy(&bits, at, 4);
    return bits;
  }

  double operator()(int64_t row, int64_t col, int64_t batch = 0) const { return element.decode(bits(row, col, batch)); }

  // What an output holds until it is written. All ones could be a result: -1, or the NaN that a GPU makes, negated.
  uint32_t blank_bits() const { return element.bytes == 2 ? 0xffa5 : element.is_float() ? 0xffa5ffa5 : 0x80000000; }

  void make_blank() {
    const std::vector<uint32_t> values(width(), blank_bits() * (element.bytes == 2 ? 0x10001 : 1));
    parallel_for(slices(), [&](int64_t index) { set_slice(index, reinterpret_cast<const uint8_t*>(values.data())); });
  }

  // A slice is a column of a column-major matrix, or a row of a row-major one. Files hold slices in order, unpadded.
  bool is_column_major() const { return row_stride < col_stride; }
  int64_t slices() const { return batches * (is_column_major() ? cols : rows); }
  int64_t width() const { return is_column_major() ? rows : cols; }

  void set_slice(int64_t slice, const uint8_t* values) {
    for_each_run(slice, [&](size_t here, size_t there, size_t bytes) { memcpy(&image[here], values + there, bytes); });
  }

  std::vector<uint8_t> slice(int64_t slice) const {
    std::vector<uint8_t> values(width() * element.bytes);
    for_each_run(slice, [&](size_t here, size_t there, size_t bytes) { memcpy(&values[there], &image[here], bytes); });
    return values;
  }

  void load(const std::string& path) {
    File file(path, "rb");
    if (file.size() != value_bytes())
      throw Failure{Exit::bad_input, format("%s has %zu bytes, and should have %zu", path.c_str(), file.size(), value_bytes())};
    std::vector<uint8_t> values(width() * element.bytes);
    for (int64_t index = 0; index < slices(); index++) {
      file.read(values.data(), values.size());
      set_slice(index, values.data());
    }
  }

  void save(const std::string& path) const {
    File file(path, "wb");
    for (int64_t index = 0; index < slices(); index++) file.write(slice(index).data(), width() * element.bytes);
    file.flush();
  }

 private:
  size_t offset(int64_t row, int64_t col, int64_t batch) const {
    return start + (batch * batch_stride + row * row_stride + col * col_stride) * element.bytes;
  }

  // Calls `copy` for each contiguous run of a slice, with its offset in the image, its offset in the slice, and its size.
  template <class Copy>
  void for_each_run(int64_t slice, Copy copy) const {
    const int64_t run = std::min(row_stride, col_stride) == 1 ? width() : 1;
    const int64_t batch = slice / (slices() / batches), own = slice % (slices() / batches);
    for (int64_t index = 0; index < width(); index += run)
      copy(is_column_major() ? offset(index, own, batch) : offset(own, index, batch), index * element.bytes, run * element.bytes);
  }
};

inline void require_shape(const Tensor& tensor, int64_t rows, int64_t cols) {
  if (tensor.rows != rows || tensor.cols != cols)
    throw Failure{Exit::bad_input, format("%s is %ldx%ld in the manifest, and the problem needs %ldx%ld",
                                          tensor.name.c_str(), tensor.rows, tensor.cols, rows, cols)};
}

// Random operands are distributed as the autotuner's are, since a GPU's clock depends on the bits that it moves.
// They are the same on every host, whatever its C library and its number of cores.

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
  // A nibble of 2:4 metadata holds two indices out of four, in ascending order. Any other value is illegal.
  const uint32_t pairs[] = {0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110};
  const uint32_t low = pairs[random.next() % 6];
  return low | pairs[random.next() % 6] << 4;
}

// Offsets send each of `whole_up_to` rows to any group, and indices are below it.
inline void fill_routing(Tensor& tensor, const Json& description, Random random) {
  const int64_t rows = description["whole_up_to"].integer(1, INT32_MAX);
  std::vector<int32_t> values(tensor.cols);
  if (tensor.is("indices")) {
    for (int32_t& index : values) index = random.next() % rows;
  } else {
    for (int64_t row = 0; row < rows; row++) values[random.next() % values.size()]++;
    std::partial_sum(values.begin(), values.end(), values.begin());
  }
  const int64_t width = tensor.width();
  for (int64_t slice = 0; slice < tensor.slices(); slice++) tensor.set_slice(slice, reinterpret_cast<const uint8_t*>(&values[slice * width]));
}

// Picks from a pool of random values, which is many times faster than drawing each of billions of elements.
inline void fill(Tensor& tensor, const Json& description, Random random) {
  const double spread = description["spread"].number(), whole_up_to = description["whole_up_to"].integer();
  std::vector<uint32_t> pool(1 << 16);
  for (uint32_t& bits : pool) bits = draw(tensor.element, spread, whole_up_to, random);

  parallel_for(tensor.slices(), [&](int64_t slice) {
    Random own = random.fork(slice);
    const int64_t width = tensor.width(), bytes = tensor.element.bytes;
    std::vector<uint8_t> values(width * bytes + sizeof(uint32_t));
    for (int64_t i = 0; i < width; i++) memcpy(&values[i * bytes], &pool[own.next() % (1 << 16)], sizeof(uint32_t));
    tensor.set_slice(slice, values.data());
  });
}

}  // namespace repro
