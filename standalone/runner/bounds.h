// The epilogue's functions in float64, and in interval arithmetic: a comparison or a quotient turns the least error in
// a sum into any error at all, so each step carries every value that a correct fp32 evaluation may hold.
#pragma once

#include <cfloat>

#include "element.h"

namespace repro {

// Where only NaN is right, `low` and `high` are NaN.
struct Estimate {
  double value, low = NAN, high = NAN;
  bool may_be_nan = false;

  static Estimate near(double value, double error = 0) {
    Estimate estimate{value};
    estimate.admit(value, error);
    return estimate;
  }

  void admit(double x, double error) {
    if (!std::isfinite(x)) error = 0;
    low = std::fmin(low, x - error), high = std::fmax(high, x + error), may_be_nan |= std::isnan(x);
  }

  // Rounding outwards keeps exact values exact, and allows for fused multiply-adds.
  Estimate in_fp32() const { return {value, round_down(low), -round_down(-high), may_be_nan}; }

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
  std::vector<double> turns = {};  // between these it is monotonic in each operand

  // Tries every combination of the points at which the result can be least, greatest or NaN.
  Estimate operator()(const Estimate* operands) const {
    double x[kMaxArity];
    for (size_t i = 0; i < arity; i++) x[i] = operands[i].value;
    Estimate result{evaluate(x)};
    explore(operands, 0, x, result);
    return result.in_fp32();
  }

 private:
  void explore(const Estimate* operands, size_t index, double* x, Estimate& result) const {
    if (index == arity) {
      const double y = evaluate(x), from_operand = error.of_operand ? error.of_operand * std::abs(*x) : 0;
      return result.admit(y, error.of_result * std::abs(y) + error.constant + from_operand);
    }
    const Estimate& own = operands[index];
    const auto visit = [&](double point) { x[index] = point, explore(operands, index + 1, x, result); };
    const auto visit_inside = [&](double point) { own.low <= point && point <= own.high ? visit(point) : void(); };
    visit(own.low);
    if (own.high > own.low) visit(own.high);
    if (own.may_be_nan) visit(NAN);
    for (double turn : turns) visit_inside(turn);
    if (arity == 2) visit_inside(operands[1 - index].low);  // where the two may be equal
  }
};

constexpr Function::Error kExact{}, kClose{0x1p-15}, kCloseNearZero{0x1p-15, 0x1p-21}, kCloseInItsTail{0x1p-15, 0, 0x1p-18};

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

}  // namespace repro
