// The product in float64 on the host, and how far a correct kernel may be from it.
#pragma once

#include "problem.h"

namespace repro {

using Indices = std::vector<int64_t>;

// Any rows by any columns of the output.
class ReferenceBlock {
 public:
  static constexpr int kRows = 128, kCols = 64;

  ReferenceBlock(const Problem& problem, const int64_t* rows, int height, const int64_t* cols, int width)
      : problem_(problem), rows_(rows), cols_(cols), sums_(4 * kRows * kCols) {
    const Element& type = problem.a().element;
    weight_roundoff_ = problem.weight.may_be_rounded() ? type.roundoff() : 0;
    sum_roundoff_ = accumulation_roundoff();

    std::vector<double> left(2 * kRows * kDepth), right(3 * kDepth * kCols);
    double *a = &left[0], *a_squared = &left[kRows * kDepth];
    double *b = &right[0], *b_squared = &right[kDepth * kCols], *b_rounding = &right[2 * kDepth * kCols];
    for (int64_t start = 0; start < problem.k; start += kDepth) {
      const int depth = std::min<int64_t>(kDepth, problem.k - start);
      for (int i = 0; i < height; i++)
        for (int k = 0; k < depth; k++) {
          const double x = problem.a()(rows[i], start + k);
          a[i * kDepth + k] = x, a_squared[i * kDepth + k] = x * x;
        }
      for (int j = 0; j < width; j++)
        for (int k = 0; k < depth; k++) {
          const double x = problem.weight(start + k, cols[j]);
          b[k * kCols + j] = x, b_squared[k * kCols + j] = x * x, b_rounding[k * kCols + j] = type.round(x) - x;
        }
      accumulate(a, b, &sums_[kExact], height, depth);
      accumulate(a_squared, b_squared, &sums_[kSquares], height, depth);
      if (weight_roundoff_) accumulate(a, b_rounding, &sums_[kRounding], height, depth);
      for (int i = 0; i < height * kCols; i++) sums_[kPeak + i] = std::max(sums_[kPeak + i], std::abs(sums_[kExact + i]));
    }
  }

  // Before the output's own rounding.
  Estimate operator()(int i, int j) const {
    const double* sums = &sums_[i * kCols + j];
    const double exact = sums[kExact], norm = std::sqrt(sums[kSquares]);
    const double largest_partial_sum = sums[kPeak] + 3 * norm;  // a kernel may add in another order
    // Rounding the weights moves the sum by a known amount, give or take the few that lie near a tie.
    const double slack = sum_roundoff_ * largest_partial_sum + std::abs(sums[kRounding]) + 2 * weight_roundoff_ * norm;
    return problem_.epilogue({exact, slack}, rows_[i], cols_[j]);
  }

 private:
  static constexpr int kDepth = 64;
  static constexpr int kExact = 0, kSquares = kRows * kCols, kRounding = 2 * kSquares, kPeak = 3 * kSquares;

  // Tensor cores truncate at each MMA, so errors add up rather than cancel. With FP8 operands they keep 14 bits,
  // which a kernel moves into fp32 after each stage unless it was asked for fast accumulation.
  double accumulation_roundoff() const {
    const double in_fp32 = (4 + problem_.k / 16.) * 0x1p-22;
    if (problem_.a().element.name != "fp8") return in_fp32;
    const int64_t run = problem_.spec().find("fast_accumulation") ? problem_.k : std::min<int64_t>(problem_.k, 256);
    return in_fp32 + (4 + run / 32.) * 0x1p-14;
  }

#if defined(__x86_64__) && !defined(__clang__)
  __attribute__((target_clones("fma", "default")))
#endif
  static void accumulate(const double* a, const double* b, double* sums, int height, int depth) {
    constexpr int kRun = 32;  // sums that stay in registers
    for (int i = 0; i < height; i++)
      for (int first = 0; first < kCols; first += kRun) {
        double run[kRun] = {};
        for (int k = 0; k < depth; k++)
#pragma GCC unroll 32
          for (int j = 0; j < kRun; j++) run[j] += a[i * kDepth + k] * b[k * kCols + first + j];
        for (int j = 0; j < kRun; j++) sums[i * kCols + first + j] += run[j];
      }
  }

  const Problem& problem_;
  const int64_t *rows_, *cols_;
  double weight_roundoff_, sum_roundoff_;
  std::vector<double> sums_;
};

}  // namespace repro
