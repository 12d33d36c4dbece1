// Computes the GEMM in float64 on the host, with how far a correct kernel may be from it, and checks outputs against it.
#pragma once

#include <mutex>
#include <tuple>

#include "problem.h"

namespace repro {

// Up to kRows rows by kCols columns of one batch or group, which need not be adjacent.
struct Block {
  static constexpr int kRows = 128, kCols = 64;

  int64_t batch;
  const int64_t *rows, *cols;
  int height, width;
};

// The exact accumulators of a block, and the error that a correct kernel may have in each.
class ReferenceAccumulators {
 public:
  ReferenceAccumulators(const Problem& problem, const Weight& weight, const Block& block)
      : is_sparse_(weight.is_sparse()), sum_roundoff_(accumulation_roundoff(problem)), tie_error_(problem.prologue.tie_error()), sums_(4 * kRows * kCols) {
    const bool is_tf32 = problem.spec().find("tf32");
    const Element& type = is_tf32 ? *Element::find("tf32") : problem.a().element;
    operand_roundoff_ = is_tf32 || weight.may_be_rounded() ? type.roundoff() : 0;

    std::vector<double> left(3 * kRows * kDepth), right(3 * kDepth * kCols);
    double *a = &left[0], *a_squared = &left[kRows * kDepth], *a_rounded = &left[2 * kRows * kDepth];
    double *b = &right[0], *b_squared = &right[kDepth * kCols], *b_rounded = &right[2 * kDepth * kCols];
    const auto [begin, end] = problem.depth_of(block.batch);
    std::vector<int64_t> rows(block.height);
    for (int i = 0; i < block.height; i++) rows[i] = problem.source_row(block.rows[i]);
    for (int64_t start = begin; start < end; start += kDepth) {
      const int depth = std::min<int64_t>(kDepth, end - start);
      for (int i = 0; i < block.height; i++)
        for (int k = 0; k < depth; k++) {
          const double x = problem.activation(rows[i], start + k, block.batch);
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

  Interval operator()(int i, int j) const {
    const double* sums = &sums_[i * kCols + j];
    const double exact = sums[kExact], norm = std::sqrt(sums[kSquares]);
    // A sparse kernel never multiplies by its zeros, and the order of a sum can turn infinity into NaN.
    if (std::isnan(exact) && is_sparse_) return {exact, -INFINITY, INFINITY, true};
    if (!std::isfinite(exact)) return {exact, exact, exact, true};
    const double largest_partial_sum = sums[kPeak] + 3 * norm;  // a kernel may add in another order
    // Rounding the operands moves the sum by a known amount, give or take the few that lie near a tie.
    const double rounding = operand_roundoff_ ? std::abs(sums[kRounded] - exact) + 2 * operand_roundoff_ * norm : 0;
    return Interval::near(exact, sum_roundoff_ * largest_partial_sum + rounding + tie_error_ * norm);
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
  double sum_roundoff_, tie_error_, operand_roundoff_;
  std::vector<double> sums_;
};

inline std::vector<Evaluation> evaluate_block(const Problem& problem, const Part& part, const Block& block) {
  std::vector<ReferenceAccumulators> exact;
  for (const Weight& weight : part.weights) exact.emplace_back(problem, weight, block);
  std::vector<Evaluation> found(block.height * block.width);
  for (int i = 0; i < block.height; i++)
    for (int j = 0; j < block.width; j++) {
      Evaluation& at = found[i * block.width + j];
      at.position = {problem.is_grouped() ? 0 : block.batch, block.rows[i], block.cols[j]};
      at.source_row = problem.source_row(block.rows[i]), at.weight_batch = block.batch, at.m = problem.m;
      for (size_t weight = 0; weight < exact.size(); weight++) at.accumulators[weight] = exact[weight](i, j);
      part.evaluate(at);
      at.position.col += part.first_col;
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
  Indices batches, rows, cols;  // the columns count from the start of a part; the rows are in order
};

// Evaluates the reference on a grid, and calls `take` with each block, from many threads at once.
inline void evaluate_grid(const Problem& problem, const Part& part, const Grid& grid,
                          const std::function<void(const std::vector<Evaluation>&)>& take) {
  std::vector<Block> strips;  // without their columns
  for (int64_t batch : problem.is_grouped() ? all_below(problem.batches) : grid.batches) {
    const auto place_of = [&](int64_t row) { return std::lower_bound(grid.rows.begin(), grid.rows.end(), row) - grid.rows.begin(); };
    const int64_t end = place_of(problem.rows_of(batch).end);
    for (int64_t top = place_of(problem.rows_of(batch).begin); top < end; top += Block::kRows)
      strips.push_back({batch, &grid.rows[top], nullptr, int(std::min<int64_t>(Block::kRows, end - top)), 0});
  }
  const int64_t across = ceil_div(grid.cols.size(), Block::kCols);
  parallel_for(strips.size() * across, [&](int64_t index) {
    Block block = strips[index / across];
    const size_t left = index % across * Block::kCols;
    block.cols = &grid.cols[left], block.width = std::min<size_t>(Block::kCols, grid.cols.size() - left);
    take(evaluate_block(problem, part, block));
  });
}

struct Accuracy {
  int64_t checked = 0, wrong = 0;
  double error_squared = 0, size_squared = 0;
  double worst_share = 0;  // the largest error, as a share of its tolerance
  struct {
    size_t output = SIZE_MAX;
    Position position;
    double got, low, high;

    auto order() const { return std::tuple(output, position.batch, position.row, position.col); }
  } first_wrong = {};

  double relative_error() const { return error_squared ? std::sqrt(error_squared / size_squared) : 0; }

  std::string describe_first_wrong(const Outputs& outputs) const {
    const auto& [output, position, got, low, high] = first_wrong;
    const std::string batch = outputs[output].batches > 1 ? format("%ld, ", position.batch) : "";
    return format("%s[%s%ld, %ld] = %.10g, and should be %.10g to %.10g", outputs[output].name.c_str(), batch.c_str(),
                  position.row, position.col, got, low, high);
  }

  void merge(const Accuracy& other) {
    checked += other.checked, wrong += other.wrong;
    error_squared += other.error_squared, size_squared += other.size_squared;
    worst_share = std::max(worst_share, other.worst_share);
    if (other.first_wrong.order() < first_wrong.order()) first_wrong = other.first_wrong;
  }
};

// The greatest value that rounding to a type can make of `x`, or a little more.
inline double rounded_up(const Element& type, double x) {
  if (!type.is_float() || std::isinf(x)) return x;
  const double most = x + type.roundoff() * std::max(std::abs(x), type.least_normal());
  return most > type.largest() ? INFINITY : most;
}

inline Accuracy compare(const Outputs& outputs, size_t output, Position position, const Interval& expected) {
  const Tensor& out = outputs[output];
  const double got = out(position.row, position.col, position.batch), error = got - expected.value;
  const double low = -rounded_up(out.element, -expected.low), high = rounded_up(out.element, expected.high);
  Accuracy result{1, std::isnan(got) ? !expected.may_be_nan : !(low <= got && got <= high)};
  if (std::isfinite(error)) {
    result.error_squared = error * error, result.size_squared = expected.value * expected.value;
    if (error) result.worst_share = std::abs(error / ((error < 0 ? low : high) - expected.value));
  }
  if (result.wrong) result.first_wrong = {output, position, got, low, high};
  return result;
}

inline Accuracy compare(const Outputs& outputs, const std::vector<Evaluation>& expected) {
  Accuracy accuracy;
  for (const Evaluation& at : expected)
    for (size_t output = 0; output < outputs.size() && !outputs[output].is("sum"); output++)
      accuracy.merge(compare(outputs, output, at.position, at.results[output]));
  return accuracy;
}

inline Accuracy check_residual_sum(const Problem& problem, const Outputs& outputs) {
  Accuracy accuracy;
  for (int64_t row = 0; outputs.back().is("sum") && row < problem.m; row++)
    for (int64_t col = 0; col < problem.k; col++)
      accuracy.merge(compare(outputs, outputs.size() - 1, {0, row, col}, Interval::near(problem.prologue.sum(row, col))));
  return accuracy;
}

inline Accuracy check_grid(const Problem& problem, const Part& part, const Outputs& outputs, const Grid& grid) {
  Accuracy total;
  std::mutex lock;
  evaluate_grid(problem, part, grid, [&](const std::vector<Evaluation>& expected) {
    const Accuracy own = compare(outputs, expected);
    const std::lock_guard guard(lock);
    total.merge(own);
  });
  return total;
}

// A large problem is only sampled: its last row of tiles, each part's last column of tiles, its first row, and a random
// row from every group of rows. No group crosses the edge of a tile, so every tile is sampled.
inline Accuracy check_values(const Problem& problem, const Outputs& outputs, bool checks_all, Random random) {
  constexpr double kSmallFlops = 0x1p33;
  constexpr int64_t kLeastGroups = 64;
  const int64_t tile_m = problem.manifest["tile"]["m"].integer(1), tile_n = problem.manifest["tile"]["n"].integer(1);
  const int64_t group = checks_all || problem.flops() <= kSmallFlops ? 1 : std::min(tile_m, ceil_div(problem.m, kLeastGroups));

  Indices whole_rows, other_rows;
  for (int64_t row = 0, sampled = 0; row < problem.m; row++) {
    if (row && row % tile_m % group == 0) sampled = row + random.next() % std::min(group, tile_m - row % tile_m);
    (row == sampled || row >= problem.m - tile_m ? whole_rows : other_rows).push_back(row);
  }
  Accuracy accuracy = check_residual_sum(problem, outputs);
  for (const Part& part : problem.parts) {
    const Indices batches = all_below(problem.batches), cols = all_below(part.n);
    accuracy.merge(check_grid(problem, part, outputs, {batches, whole_rows, cols}));
    accuracy.merge(check_grid(problem, part, outputs, {batches, other_rows, {cols.end() - std::min(tile_n, part.n), cols.end()}}));
  }
  return accuracy;
}

template <class Predicate>
int64_t count_elements(const Tensor& tensor, Predicate holds) {
  std::atomic<int64_t> total{0};
  parallel_for(tensor.batches * tensor.rows, [&](int64_t index) {
    const int64_t batch = index / tensor.rows, row = index % tensor.rows;
    int64_t count = 0;
    for (int64_t col = 0; col < tensor.cols; col++) count += holds(row, col, batch);
    total += count;
  });
  return total;
}

// Whether the blank's bytes occur at the place of any element. It is many times faster than a visit to each element.
inline bool may_have_blanks(const Tensor& out) {
  const uint64_t ones = out.element.bytes == 2 ? 0x0001000100010001 : 0x0000000100000001;
  const uint64_t blanks = ones * out.blank_bits(), signs = ones << (out.element.bytes == 2 ? 15 : 31);
  std::atomic<bool> found{false};
  parallel_runs(out.span_bytes(), [&](size_t first, size_t bytes) {
    const uint8_t* run = &out.image[out.start + first];
    uint64_t zeros = 0;  // has a sign bit for each element that equals the blank
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {  // the last word may reach into the guard band
      uint64_t word;
      memcpy(&word, run + at, sizeof word);
      word ^= blanks, zeros |= (word - ones) & ~word;
    }
    if (zeros & signs) found = true;
  });
  return found;
}

inline int64_t count_unwritten(const Problem& problem, const Outputs& outputs) {
  int64_t count = 0;
  for (const Tensor& out : outputs)
    if (may_have_blanks(out))
      count += count_elements(out, [&](int64_t row, auto... rest) { return row < problem.written_rows() && out.bits(row, rest...) == out.blank_bits(); });
  return count;
}

inline int64_t count_differences(const Problem& problem, const Outputs& some, const Outputs& others) {
  int64_t count = 0;
  for (size_t i = 0; i < some.size(); i++)
    count += count_elements(some[i], [&](int64_t row, auto... rest) {
      return row < problem.written_rows() && some[i].bits(row, rest...) != others[i].bits(row, rest...);
    });
  return count;
}

inline int64_t count_written_bytes(const uint8_t* first, size_t bytes) { return bytes - std::count(first, first + bytes, kPoison); }

// The bytes that were written in the outputs' guard bands, or in the padding between their rows or columns.
inline int64_t count_stray_bytes(const Outputs& outputs) {
  int64_t count = 0;
  for (const Tensor& out : outputs) {
    const uint8_t* first = &out.image[out.start];
    count += count_written_bytes(out.image.data(), out.start) + count_written_bytes(first + out.span_bytes(), kGuardBytes);
    if (out.span_bytes() == out.value_bytes()) continue;
    count += count_written_bytes(first, out.span_bytes());
    for (int64_t slice = 0; slice < out.slices(); slice++) count -= count_written_bytes(out.slice(slice).data(), out.width() * out.element.bytes);
  }
  return count;
}

}  // namespace repro
