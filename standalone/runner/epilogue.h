// The epilogue's expression, evaluated at one place of the output.
#pragma once

#include "bounds.h"
#include "tensor.h"

namespace repro {

constexpr int kMaxStores = 2;

struct Place {
  int64_t batch, row, col;
};

struct Evaluation {
  Place place;  // within its part
  Estimate sums[2];
  Estimate results[1 + kMaxStores];  // the output, then what is stored
};

class Expression {
 public:
  // A node is "acc", "acc1", a number, "inf", "-inf", ["input", index, ...], ["store", index, type, operand]
  // or [function, operands...].
  Expression(const Json& node, const std::vector<const Tensor*>& inputs, int sums, int stores) {
    if (node.is_number()) {
      constant_ = node.number();
    } else if (node.is_text()) {
      if (node.text() == "inf" || node.text() == "-inf") constant_ = std::stod(node.text());
      else if (node.text() == "acc" || (node.text() == "acc1" && sums > 1)) sum_ = node.text() == "acc1";
      else node.refuse("must be a weight's sums, a number or a list");
    } else if (node.at(0).text() == "input") {
      input_ = inputs[node.at(1).integer(0, int64_t(inputs.size()) - 1)];
    } else if (node.at(0).text() == "store") {
      store_ = node.at(1).integer(0, stores - 1);
      operands_.emplace_back(node.at(3), inputs, sums, stores);
    } else {
      for (size_t i = 1; i < node.items().size(); i++) operands_.emplace_back(node.at(i), inputs, sums, stores);
      for (const Function& function : kFunctions)
        if (function.name == node.at(0).text() && function.arity == operands_.size()) function_ = &function;
      if (!function_) node.refuse("is not a known function");
    }
  }

  Estimate operator()(Evaluation& at) const {
    if (sum_ >= 0) return at.sums[sum_];
    if (store_ >= 0) return at.results[1 + store_] = operands_[0](at);
    if (!function_) return Estimate::near(input_ ? read(*input_, at.place) : constant_).in_fp32();
    Estimate operands[kMaxArity];
    for (size_t i = 0; i < operands_.size(); i++) operands[i] = operands_[i](at);
    return (*function_)(operands);
  }

 private:
  static double read(const Tensor& input, Place place) {
    return input(input.rows > 1 ? place.row : 0, input.cols > 1 ? place.col : 0, place.batch);
  }

  int sum_ = -1, store_ = -1;
  double constant_ = 0;
  const Tensor* input_ = nullptr;
  const Function* function_ = nullptr;
  std::vector<Expression> operands_;
};

}  // namespace repro
