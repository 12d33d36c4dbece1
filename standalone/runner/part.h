// The operands behind some columns of the output. A GEMM that is not in parts has one, for all of them.
#pragma once

#include <optional>

#include "epilogue.h"
#include "weight.h"

namespace repro {

class Part {
 public:
  const int64_t first_col, n;
  std::vector<Weight> weights;  // two, if it is gated

  // Takes its operands from the front of the range.
  Part(const Json& spec, const Tensor*& next, const Tensor* end, int64_t first_col, int64_t m, int64_t n, int64_t k)
      : first_col(first_col), n(n) {
    const size_t most_weights = spec.find("parts") ? 1 : 2;
    for (; next != end && next->is("b") && weights.size() < most_weights; next += weights.back().tensors.size())
      weights.emplace_back(spec, next, end, n, k);
    if (weights.empty()) throw Failure{Exit::bad_input, "the manifest has no operand b"};

    std::vector<const Tensor*> inputs;
    for (; next != end && next->is("input"); inputs.push_back(next++))
      require_shape(*next, next->rows > 1 ? m : 1, next->cols > 1 ? n : 1);
    int stores = 0;
    for (; next != end && next->is("store") && stores < kMaxStores; stores++) require_shape(*next++, m, n);
    epilogue_.emplace(spec["epilogue"], inputs, weights.size(), stores);
  }

  void evaluate(Evaluation& at) const { at.results[0] = (*epilogue_)(at); }

 private:
  std::optional<Expression> epilogue_;
};

}  // namespace repro
