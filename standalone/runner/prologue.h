// What a kernel's prologue makes of each row of `a`: a residual add, an RMSNorm and quantising, with eager's roundings.
#pragma once

#include <cfloat>

#include "tensor.h"

namespace repro {

class Prologue {
 public:
  // Its own operands are the last of all.
  Prologue(const Json& spec, const std::vector<Tensor>& operands) : steps_(spec.find("prologue")), a_(operands[0]) {
    if (!steps_) return;
    const auto take = [&](const char* kind, int64_t rows) {
      if (++operands_ >= operands.size() || !operands.end()[-operands_].is(kind))
        throw Failure{Exit::bad_input, format("the manifest has no operand %s", kind)};
      require_shape(operands.end()[-operands_], rows, a_.cols);
      return &operands.end()[-operands_];
    };
    if (steps_->find("adds_residual")) take("sum", a_.rows), residual_ = take("residual", a_.rows);
    if ((weight_kind_ = (*steps_)["weight"].text()) != "none") weight_ = take("norm", 1);
    if (steps_->find("quantizes")) codes_ = &Element::named(spec["weights"]["dtype"]);
    const Json* eps = steps_->find("eps");
    const double epsilon = eps ? eps->number() : 0;

    values_.resize(a_.rows * a_.cols);
    parallel_for(a_.rows, [&](int64_t row) {
      double* values = &values_[row * a_.cols];
      for (int64_t k = 0; k < a_.cols; k++) values[k] = a_.element.cast(sum(row, k));
      if (eps) normalize(values, epsilon);
      if (codes_) quantize(values);
    });
  }

  bool exists() const { return steps_; }
  size_t operands() const { return operands_; }
  double sum(int64_t row, int64_t k) const { return a_(row, k) + (residual_ ? (*residual_)(row, k) : 0); }
  double operator()(int64_t row, int64_t k) const { return values_[row * a_.cols + k]; }

  // A value near a tie may round either way, and with it a row's scale. This is the error over the norm of a sum's terms.
  double tie_error() const { return !steps_ ? 0 : codes_ ? 0x1p-4 : 2 * a_.element.roundoff(); }

 private:
  void normalize(double* values, double eps) const {
    const double factor = 1 / std::sqrt(std::inner_product(values, values + a_.cols, values, 0.) / a_.cols + eps);
    for (int64_t k = 0; k < a_.cols; k++) {
      const double y = values[k] * factor, weight = (weight_ ? (*weight_)(0, k) : 1) + (weight_kind_ == "plus_one");
      values[k] = a_.element.cast((weight_kind_ == "after_rounding" ? a_.element.cast(y) : y) * weight);
    }
  }

  // In fp32, since many products are exactly at a tie.
  void quantize(double* values) const {
    float largest = 0;
    for (int64_t k = 0; k < a_.cols; k++) largest = std::isnan(values[k]) ? NAN : std::max<float>(largest, std::abs(values[k]));
    const float scale = std::max(largest * float(1. / (codes_->is_float() ? 448 : 127)), FLT_MIN), reciprocal = 1 / scale;
    for (int64_t k = 0; k < a_.cols; k++) {
      const float scaled = float(values[k]) * reciprocal;
      values[k] = (codes_->is_float() ? codes_->round(scaled) : std::nearbyint(scaled)) * scale;
    }
  }

  const Json* steps_;
  const Tensor& a_;
  const Tensor *weight_ = nullptr, *residual_ = nullptr;
  const Element* codes_ = nullptr;
  std::string weight_kind_;
  size_t operands_ = 0;
  std::vector<double> values_;
};

}  // namespace repro
