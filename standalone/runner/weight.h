// The [K, N] matrix that `b` and its scales, zeros or metadata stand for.
#pragma once

#include "parallel.h"
#include "tensor.h"

namespace repro {

inline void require_shape(const Tensor& tensor, int64_t rows, int64_t cols) {
  if (tensor.rows != rows || tensor.cols != cols)
    throw Failure{Exit::bad_input, format("%s is %ldx%ld in the manifest, and the problem needs %ldx%ld",
                                          tensor.name.c_str(), tensor.rows, tensor.cols, rows, cols)};
}

class Weight {
 public:
  std::vector<const Tensor*> tensors;  // b first

  Weight(const Json& spec, const Tensor* b, const Tensor* end, int64_t n, int64_t k) : tensors{b}, b_(b) {
    const auto take = [&](const char* kind) { return b + 1 != end && b[1].is(kind) ? tensors.emplace_back(++b) : nullptr; };
    scales_ = take("scales"), zeros_ = scales_ ? take("zeros") : nullptr, metadata_ = take("metadata");
    is_int4_ = b_->element.name == "int4";
    const Json* group_size = scales_ ? spec["weights"].find("group_size") : nullptr;
    group_size_ = group_size ? group_size->integer(1) : k;
    has_offsets_ = zeros_ && spec["weights"]["zeros"].text() == "offset";
    is_semi_structured_ = metadata_ && spec.find("semi_structured");
    may_be_rounded_ = group_size || has_offsets_;

    require_shape(*b_, is_int4_ ? ceil_div(k, 32) * 16 : metadata_ ? ceil_div(k, 4) * 2 : k, n);
    if (scales_) require_shape(*scales_, ceil_div(k, group_size_), n);
    if (zeros_) require_shape(*zeros_, ceil_div(k, group_size_), n);
    if (is_semi_structured_) require_shape(*metadata_, ceil_div(k, 32), ceil_div(n, 32) * 32 * 4);
    else if (metadata_) require_shape(*metadata_, ceil_div(k, 128), ceil_div(n, 64) * 64 * 16);
  }

  bool is_sparse() const { return metadata_; }

  // Whether a kernel has reason to round each weight to the activations' type. One scale for all of K can wait.
  bool may_be_rounded() const { return may_be_rounded_; }

  double operator()(int64_t k, int64_t n, int64_t batch) const {
    if (metadata_) return kept_value(k, n);
    const double code = is_int4_ ? int4_code(k, n) : (*b_)(k, n, batch);
    if (!scales_) return code;
    const double scale = (*scales_)(k / group_size_, n), zero = zeros_ ? (*zeros_)(k / group_size_, n) : 0;
    return has_offsets_ ? code * scale + zero : (code - zero) * scale;
  }

 private:
  // Of 32 consecutive codes, number 8p + 2t + h is stored plus 8, at bit 16h + 4p of 32-bit word t.
  int int4_code(int64_t k, int64_t n) const {
    const int p = k / 8 % 4, t = k / 2 % 4, h = k % 2, bit = 32 * t + 16 * h + 4 * p;
    return int(b_->bits(k / 32 * 16 + bit / 8, n) >> bit % 8 & 15) - 8;
  }

  double kept_value(int64_t k, int64_t n) const {
    const uint32_t places = (is_semi_structured_ ? semi_structured_byte(k, n) : places_byte(k, n)) >> (k / 4 % 2 * 4), place = k % 4;
    return places % 4 == place ? (*b_)(k / 4 * 2, n) : places / 4 % 4 == place ? (*b_)(k / 4 * 2 + 1, n) : 0;
  }

  // A row of the metadata covers 128 of K, with 16 bytes for each channel. With 16-bit values, those of
  // 16 channels are interleaved in the order in which a warp hands them to its MMAs.
  uint32_t places_byte(int64_t k, int64_t n) const {
    const int byte = k / 8 % 16, mma = byte / 4, half = byte / 2 % 2;
    const int64_t interleaved = n / 16 * 256 + half * 128 + n % 8 * 16 + mma * 4 + n / 8 % 2 * 2 + byte % 2;
    return metadata_->bits(k / 128, b_->element.bytes == 1 ? n * 16 + byte : interleaved);
  }

  // CUTLASS 2.x's rows cover 32 of K, and interleave 32 channels.
  uint32_t semi_structured_byte(int64_t k, int64_t n) const {
    return metadata_->bits(k / 32, n / 32 * 128 + n % 8 * 16 + n / 16 % 2 * 8 + k / 16 % 2 * 4 + n / 8 % 2 * 2 + k / 8 % 2);
  }

  const Tensor *b_, *scales_, *zeros_, *metadata_;
  int64_t group_size_;
  bool is_int4_, is_semi_structured_, has_offsets_, may_be_rounded_;
};

}  // namespace repro
