// A matrix or a batch of them on the host, laid out byte for byte as it will be on the GPU.
#pragma once

#include "element.h"
#include "file.h"

namespace repro {

// Whatever is not an element holds this: the guard bands, and the gaps between lines. It is NaN in each float type.
constexpr uint8_t kPoison = 0xff;
constexpr size_t kGuardBytes = 256 << 10;

class Tensor {
 public:
  const std::string name;
  const Element& element;
  const int64_t rows, cols, row_stride, col_stride;
  const int64_t batches, batch_stride;  // one that all batches share has a stride of zero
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

  // Whether it is of a kind, such as "b" or "input". Numbers follow in its name.
  bool is(const std::string& kind) const { return name.substr(0, name.find_first_of("_0123456789")) == kind; }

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
    for (int64_t index = 0; index < lines(); index++) set_line(index, reinterpret_cast<const uint8_t*>(values.data()));
  }

  // A line is a column if the rows are closer together, and otherwise a row. Files hold line after line, with no gaps.
  bool is_column_major() const { return row_stride < col_stride; }
  int64_t lines() const { return batches * (is_column_major() ? cols : rows); }
  int64_t width() const { return is_column_major() ? rows : cols; }

  void set_line(int64_t line, const uint8_t* values) {
    for_each_run(line, [&](size_t here, size_t there, size_t bytes) { memcpy(&image[here], values + there, bytes); });
  }

  std::vector<uint8_t> line(int64_t line) const {
    std::vector<uint8_t> values(width() * element.bytes);
    for_each_run(line, [&](size_t here, size_t there, size_t bytes) { memcpy(&values[there], &image[here], bytes); });
    return values;
  }

  void load(const std::string& path) {
    File file(path, "rb");
    if (file.size() != value_bytes())
      throw Failure{Exit::bad_input, format("%s has %zu bytes, and should have %zu", path.c_str(), file.size(), value_bytes())};
    std::vector<uint8_t> values(width() * element.bytes);
    for (int64_t index = 0; index < lines(); index++) {
      file.read(values.data(), values.size());
      set_line(index, values.data());
    }
  }

  void save(const std::string& path) const {
    File file(path, "wb");
    for (int64_t index = 0; index < lines(); index++) file.write(line(index).data(), width() * element.bytes);
    file.flush();
  }

 private:
  size_t offset(int64_t row, int64_t col, int64_t batch) const {
    return start + (batch * batch_stride + row * row_stride + col * col_stride) * element.bytes;
  }

  // Gives the place of each run of adjacent elements in the image, its place in the line, and its size.
  template <class Copy>
  void for_each_run(int64_t line, Copy copy) const {
    const int64_t run = std::min(row_stride, col_stride) == 1 ? width() : 1;
    const int64_t batch = line / (lines() / batches), own = line % (lines() / batches);
    for (int64_t index = 0; index < width(); index += run)
      copy(is_column_major() ? offset(index, own, batch) : offset(own, index, batch), index * element.bytes, run * element.bytes);
  }
};

}  // namespace repro
