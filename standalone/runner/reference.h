// The product in float64 on the host, and how far a correct kernel may be from it.
#pragma once

#include "problem.h"

namespace repro {

// Any rows by any columns of one batch.
struct Block {
  static constexpr int kRows = 128, kCols = 64;

  int64_t batch;
  const int64_t *rows, *cols;
  int height, width;
};

class ReferenceSums {
 public:
  ReferenceSums(const Problem& problem, const Weight& weight, const Block& block)
      : is_sparse_(weight.is_sparse()), sum_roundoff_(accumulation_roundoff(problem)), sums_(4 * kRows * kCols) {
    const bool is_tf32 = problem.spec().find("tf32");
    const Element& type = is_tf32 ? *Element::find("tf32") : problem.a().element;
    operand_roundoff_ = is_tf32 || weight.may_be_rounded() ? type.roundoff() : 0;

    std::vector<double> left(3 * kRows * kDepth), right(3 * kDepth * kCols);
    double *a = &left[0], *a_squared = &left[kRows * kDepth], *a_rounded = &left[2 * kRows * kDepth];
    double *b = &right[0], *b_squared = &right[kDepth * kCols], *b_rounded = &right[2 * kDepth * kCols];
    for (int64_t start = 0; start < problem.k; start += kDepth) {
      const int depth = std::min<int64_t>(kDepth, problem.k - start);
      for (int i = 0; i < block.height; i++)
        for (int k = 0; k < depth; k++) {
          const double x = problem.a()(block.rows[i], start + k, block.batch);
          a[i * kDepth + k] = x, a_squared[i * kDepth + k] = x * x, a_rounded[i * kDepth + k] = type.round(x);
        }
      for (int j = 0; j < block.width; j++)
        for (int k = 0; k < depth; k++) {
          const double x = weight(start + k, block.cols[j], block.batch);
          b[k * kCols + j] = x, b_squared[k * kCols + j] = x * x, b_rounded[k * kCols + j] = type.round(x);
        }
      accumulate(a, b, &sums_[kExact], block.height, depth);
      accumulate(a_squared, b_squared, &sums_[kSquares], block.height, depth);
      if (operand_roundoff_) accumulate(a_rounded, b_rounded, &sums_[kRounded], block.height, depth);
      for (int i = 0; i < block.height * kCols; i++) sums_[kPeak + i] = std::max(sums_[kPeak + i], std::abs(sums_[kExact + i]));
    }
  }

  Estimate operator()(int i, int j) const {
    const double* sums = &sums_[i * kCols + j];
    const double exact = sums[kExact], norm = std::sqrt(sums[kSquares]);
    // A sparse kernel never multiplies by its zeros, and the order of a sum can turn infinity into NaN.
    if (std::isnan(exact) && is_sparse_) return {exact, -INFINITY, INFINITY, true};
    if (!std::isfinite(exact)) return {exact, exact, exact, true};
    const double largest_partial_sum = sums[kPeak] + 3 * norm;  // a kernel may add in another order
    // Rounding the operands moves the sum by a known amount, give or take the few that lie near a tie.
    const double rounding = operand_roundoff_ ? std::abs(sums[kRounded] - exact) + 2 * operand_roundoff_ * norm : 0;
    return Estimate::near(exact, sum_roundoff_ * largest_partial_sum + rounding);
  }

 private:
  static constexpr int kRows = Block::kRows, kCols = Block::kCols, kDepth = 64;
  static constexpr int kExact = 0, kSquares = kRows * kCols, kRounded = 2 * kSquares, kPeak = 3 * kSquares;

  // Tensor cores truncate at each MMA, so errors add up rather than cancel. With FP8 operands they keep 14 bits,
  // which a kernel moves into fp32 after each stage unless it was asked for fast accumulation.
  static double accumulation_roundoff(const Problem& problem) {
    const Element& type = problem.a().element;
    if (!type.is_float()) return problem.manifest["out"]["type"].text() == "int32" ? 0 : 0x1p-22;
    const double in_fp32 = (4 + problem.k * std::max(type.bytes, 2) / 32.) * 0x1p-22;
    if (type.bytes > 1) return in_fp32;
    const int64_t run = problem.spec().find("fast_accumulation") ? problem.k : std::min<int64_t>(problem.k, 256);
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

  bool is_sparse_;
  double sum_roundoff_, operand_roundoff_;
  std::vector<double> sums_;
};

inline std::vector<Evaluation> evaluate_block(const Problem& problem, const Part& part, const Block& block) {
  std::vector<ReferenceSums> sums;
  for (const Weight& weight : part.weights) sums.emplace_back(problem, weight, block);
  std::vector<Evaluation> found(block.height * block.width);
  for (int i = 0; i < block.height; i++)
    for (int j = 0; j < block.width; j++) {
      Evaluation& at = found[i * block.width + j];
      at.place = {block.batch, block.rows[i], block.cols[j]};
      for (size_t weight = 0; weight < sums.size(); weight++) at.sums[weight] = sums[weight](i, j);
      part.evaluate(at);
      at.place.col += part.first_col;
    }
  return found;
}

using Indices = std::vector<int64_t>;

inline Indices all_below(int64_t extent) {
  Indices indices(extent);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

struct Grid {
  Indices batches, rows, cols;  // the columns are a part's own
};

// Hands over a block at a time, from many threads at once.
inline void evaluate_grid(const Problem& problem, const Part& part, const Grid& grid,
                          const std::function<void(const std::vector<Evaluation>&)>& take) {
  const int64_t down = ceil_div(grid.rows.size(), Block::kRows), across = ceil_div(grid.cols.size(), Block::kCols);
  parallel_for(grid.batches.size() * down * across, [&](int64_t index) {
    const size_t top = index / across % down * Block::kRows, left = index % across * Block::kCols;
    const int height = std::min<size_t>(Block::kRows, grid.rows.size() - top);
    const int width = std::min<size_t>(Block::kCols, grid.cols.size() - left);
    take(evaluate_block(problem, part, {grid.batches[index / across / down], &grid.rows[top], &grid.cols[left], height, width}));
  });
}

}  // namespace repro
