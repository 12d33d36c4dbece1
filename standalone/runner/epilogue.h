// The epilogue in float64, with a bound on how far a correct fp32 evaluation may stray from it.
#pragma once

#include "tensor.h"

namespace repro {

struct Estimate {
  double value, slack;
};

struct Function {
  const char* name;
  size_t arity;
  double (*evaluate)(const double* x);
};

inline const Function kFunctions[] = {
    {"add", 2, [](const double* x) { return x[0] + x[1]; }},
    {"mul", 2, [](const double* x) { return x[0] * x[1]; }},
    {"relu", 1, [](const double* x) { return *x < 0 ? 0 : *x; }},
    {"gelu", 1, [](const double* x) { return *x / 2 * std::erfc(-*x / std::sqrt(2.)); }},
    {"gelu_tanh", 1, [](const double* x) { return *x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (*x + 0.044715 * std::pow(*x, 3)))); }},
    {"silu", 1, [](const double* x) { return *x / (1 + std::exp(-*x)); }},
};

class Expression {
 public:
  // A node is "acc", a number, ["input", index, ...] or [function, operands...].
  Expression(const Json& node, const std::vector<const Tensor*>& inputs) {
    if (node.is_number()) {
      constant_ = node.number();
    } else if (node.is_text()) {
      if (node.text() != "acc") node.refuse("must be \"acc\", a number or a list");
      is_accumulator_ = true;
    } else if (node.at(0).text() == "input") {
      input_ = inputs[node.at(1).integer(0, int64_t(inputs.size()) - 1)];
    } else {
      for (size_t i = 1; i < node.items().size(); i++) operands_.emplace_back(node.at(i), inputs);
      for (const Function& function : kFunctions)
        if (function.name == node.at(0).text() && function.arity == operands_.size()) function_ = &function;
      if (!function_) node.refuse("is not a known function");
    }
  }

  Estimate operator()(Estimate acc, int64_t row, int64_t col) const {
    if (is_accumulator_) return acc;
    if (input_) return {(*input_)(input_->rows > 1 ? row : 0, input_->cols > 1 ? col : 0), 0};
    if (!function_) return {constant_, kRoundoff * std::abs(constant_)};

    double x[kMaxArity], slacks[kMaxArity];
    for (size_t i = 0; i < operands_.size(); i++) {
      const Estimate operand = operands_[i](acc, row, col);
      x[i] = operand.value, slacks[i] = operand.slack;
    }
    const double value = function_->evaluate(x);
    // An activation's tail is a difference of numbers near one, times its operand.
    double slack = kRoundoff * (std::abs(value) + (function_->arity == 1 ? std::abs(x[0]) : 0));
    for (size_t i = 0; i < operands_.size(); i++) {
      const double centre = x[i];
      const auto change = [&](double moved) { return x[i] = moved, std::abs(function_->evaluate(x) - value); };
      if (slacks[i]) slack += std::max(change(centre - slacks[i]), change(centre + slacks[i]));
      x[i] = centre;
    }
    return {value, slack};
  }

 private:
  static constexpr size_t kMaxArity = 2;
  static constexpr double kRoundoff = 0x1p-21;  // four ulps of fp32

  bool is_accumulator_ = false;
  double constant_ = 0;
  const Tensor* input_ = nullptr;
  const Function* function_ = nullptr;
  std::vector<Expression> operands_;
};

}  // namespace repro
