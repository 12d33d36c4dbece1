// The epilogue in float64 and in interval arithmetic. A comparison or a quotient can turn the least error in an
// accumulator into any error at all, so each step carries every value that a correct fp32 evaluation may hold.
#pragma once

#include <cfloat>

#include "tensor.h"

namespace repro {

// An exact value, and the range in which a correct result lies. Where only NaN is right, `low` and `high` are NaN.
struct Interval {
  double value, low = NAN, high = NAN;
  bool may_be_nan = false;

  static Interval near(double value, double error = 0) {
    Interval interval{value};
    interval.include(value, error);
    return interval;
  }

  void include(double x, double error) {
    if (!std::isfinite(x)) error = 0;
    low = std::fmin(low, x - error), high = std::fmax(high, x + error), may_be_nan |= std::isnan(x);
  }

  // Rounding outwards keeps exact values exact, and allows for fused multiply-adds.
  Interval in_fp32() const { return {value, round_down(low), -round_down(-high), may_be_nan}; }

 private:
  static double round_down(double x) {
    constexpr double kFlushed = 0x1p-118;  // smaller values may become zero, as may a product with one that did
    const float nearest = x;
    return x > 0 && x < kFlushed ? 0 : nearest > x ? std::nextafter(nearest, -INFINITY) : nearest;
  }
};

constexpr size_t kMaxArity = 3;

struct Function {
  struct Error {
    double of_result, constant, of_operand;
  };

  std::string name;
  size_t arity;
  double (*evaluate)(const double* x);
  Error error = {};
  std::vector<double> turning_points = {};  // between these, the function is monotonic in each operand

  // Tries every combination of the points at which the result can be least, greatest or NaN.
  Interval operator()(const Interval* operands) const {
    double x[kMaxArity];
    for (size_t i = 0; i < arity; i++) x[i] = operands[i].value;
    Interval result{evaluate(x)};
    explore(operands, 0, x, result);
    return result.in_fp32();
  }

 private:
  void explore(const Interval* operands, size_t index, double* x, Interval& result) const {
    if (index == arity) {
      const double y = evaluate(x), from_operand = error.of_operand ? error.of_operand * std::abs(*x) : 0;
      return result.include(y, error.of_result * std::abs(y) + error.constant + from_operand);
    }
    const Interval& own = operands[index];
    const auto visit = [&](double point) { x[index] = point, explore(operands, index + 1, x, result); };
    const auto visit_inside = [&](double point) { own.low <= point && point <= own.high ? visit(point) : void(); };
    visit(own.low);
    if (own.high > own.low) visit(own.high);
    if (own.may_be_nan) visit(NAN);
    for (double point : turning_points) visit_inside(point);
    if (arity == 2) visit_inside(operands[1 - index].low);  // where the two may be equal
  }
};

constexpr Function::Error kExact{}, kClose{0x1p-15}, kCloseNearZero{0x1p-15, 0x1p-21}, kCloseInItsTail{0x1p-15, 0, 0x1p-18};

// Written independently of cutlass_backend/spec/functions.py. A test holds both to the same names and arities.
#define OF_X(expression) [](const double* x) -> double { return expression; }
inline const Function kFunctions[] = {
    {"add", 2, OF_X(x[0] + x[1])},
    {"sub", 2, OF_X(x[0] - x[1])},
    {"mul", 2, OF_X(x[0] * x[1]), kExact, {0.}},
    {"div", 2, OF_X(x[0] / x[1]), kClose, {0., -0.}},
    {"min", 2, OF_X(x[0] < x[1] || std::isnan(x[0]) ? x[0] : x[1])},
    {"max", 2, OF_X(x[0] > x[1] || std::isnan(x[0]) ? x[0] : x[1])},
    {"lt", 2, OF_X(x[0] < x[1])},
    {"le", 2, OF_X(x[0] <= x[1])},
    {"eq", 2, OF_X(x[0] == x[1])},
    {"ne", 2, OF_X(x[0] != x[1])},
    {"where", 3, OF_X(x[0] != 0 ? x[1] : x[2]), kExact, {0.}},
    {"neg", 1, OF_X(-*x)},
    {"abs", 1, OF_X(std::abs(*x)), kExact, {0.}},
    {"relu", 1, OF_X(*x < 0 ? 0 : *x)},
    {"gelu", 1, OF_X(*x / 2 * std::erfc(-*x / std::sqrt(2.))), kCloseInItsTail, {-FLT_MAX, -0.7517915}},
    {"gelu_tanh", 1, OF_X(*x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (*x + 0.044715 * std::pow(*x, 3))))), kCloseInItsTail, {-FLT_MAX, -0.7524614}},
    {"silu", 1, OF_X(*x / (1 + std::exp(-*x))), kClose, {-FLT_MAX, -1.2784645}},
    {"sigmoid", 1, OF_X(1 / (1 + std::exp(-*x))), kClose},
    {"tanh", 1, OF_X(std::tanh(*x)), kCloseNearZero},
    {"erf", 1, OF_X(std::erf(*x)), kCloseNearZero},
    {"exp", 1, OF_X(std::exp(*x)), kClose},
    {"log", 1, OF_X(std::log(*x)), kCloseNearZero, {0.}},
    {"sqrt", 1, OF_X(std::sqrt(*x)), kClose, {0.}},
    {"rsqrt", 1, OF_X(1 / std::sqrt(*x)), kClose, {0., -0.}},
    {"to_bf16", 1, OF_X(Element::find("bf16")->cast(*x))},
    {"to_fp16", 1, OF_X(Element::find("fp16")->cast(*x))},
};
#undef OF_X

constexpr int kMaxStores = 2;

struct Position {
  int64_t batch, row, col;
};

// The epilogue's inputs and results at one position of the output.
struct Evaluation {
  Position position;  // while the epilogue runs, the column is within its part
  int64_t source_row, weight_batch;  // which row of `a` and which weight it is made from, in a grouped GEMM too
  int64_t m;
  Interval accumulators[2];
  Interval results[1 + kMaxStores];  // the output, then the intermediates that the epilogue stores
};

class Expression {
 public:
  // A node is "acc", "acc1", a number, "inf", "-inf", ["input", index, ...], ["store", index, type, operand]
  // or [function, operands...].
  Expression(const Json& node, const std::vector<const Tensor*>& inputs, int64_t rows, int accumulators, int stores) {
    if (node.is_number()) {
      constant_ = node.number();
    } else if (node.is_text()) {
      if (node.text() == "inf" || node.text() == "-inf") constant_ = std::stod(node.text());
      else if (node.text() == "acc" || (node.text() == "acc1" && accumulators > 1)) accumulator_ = node.text() == "acc1";
      else node.refuse("must be an accumulator, a number or a list");
    } else if (node.at(0).text() == "input") {
      input_ = inputs[node.at(1).integer(0, int64_t(inputs.size()) - 1)];
      has_runs_ = node.at(2).text() == "runs";
      if (!has_runs_ && node.at(2).text() != "periodic" && input_->rows != 1 && input_->rows != rows)
        node.refuse(format("reads %s, which has %ld rows and not %ld", input_->name.c_str(), input_->rows, rows));
    } else if (node.at(0).text() == "store") {
      store_ = node.at(1).integer(0, stores - 1);
      operands_.emplace_back(node.at(3), inputs, rows, accumulators, stores);
    } else {
      for (size_t i = 1; i < node.items().size(); i++) operands_.emplace_back(node.at(i), inputs, rows, accumulators, stores);
      for (const Function& function : kFunctions)
        if (function.name == node.at(0).text() && function.arity == operands_.size()) function_ = &function;
      if (!function_) node.refuse("is not a known function");
    }
  }

  Interval operator()(Evaluation& at) const {
    if (accumulator_ >= 0) return at.accumulators[accumulator_];
    if (store_ >= 0) return at.results[1 + store_] = operands_[0](at);
    if (!function_) return Interval::near(input_ ? read(*input_, at) : constant_).in_fp32();
    Interval operands[kMaxArity];
    for (size_t i = 0; i < operands_.size(); i++) operands[i] = operands_[i](at);
    return (*function_)(operands);
  }

 private:
  double read(const Tensor& input, const Evaluation& at) const {
    const int64_t row = has_runs_ ? at.source_row / ceil_div(at.m, input.rows) : at.source_row % input.rows;
    return input(row, input.cols > 1 ? at.position.col : 0, at.weight_batch);
  }

  int accumulator_ = -1, store_ = -1;
  bool has_runs_ = false;
  double constant_ = 0;
  const Tensor* input_ = nullptr;
  const Function* function_ = nullptr;
  std::vector<Expression> operands_;
};

}  // namespace repro
