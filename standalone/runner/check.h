// Whether an output is right.
#pragma once

#include <mutex>
#include <utility>

#include "reference.h"

namespace repro {

struct Accuracy {
  int64_t checked = 0, wrong = 0;
  double error_squared = 0, size_squared = 0;
  double worst_share = 0;  // of what is allowed
  struct {
    int64_t row = INT64_MAX, col = 0;
    double got, expected, allowed;
  } first_wrong;

  double relative_error() const { return error_squared ? std::sqrt(error_squared / size_squared) : 0; }

  void merge(const Accuracy& other) {
    checked += other.checked, wrong += other.wrong;
    error_squared += other.error_squared, size_squared += other.size_squared;
    worst_share = std::max(worst_share, other.worst_share);
    if (std::pair(other.first_wrong.row, other.first_wrong.col) < std::pair(first_wrong.row, first_wrong.col))
      first_wrong = other.first_wrong;
  }
};

inline Accuracy compare(const Problem& problem, const Tensor& out, int64_t row, int64_t col, Estimate expected) {
  const Element& type = out.element;
  const double got = out(row, col), size = std::abs(expected.value), error = std::abs(got - expected.value);
  const double slack = std::isfinite(expected.slack) ? expected.slack : 0;  // as for the ReLU of minus infinity
  const double allowed = slack + type.roundoff() * std::max(size + slack, type.least_normal());
  Accuracy result{1};
  if (!std::isfinite(expected.value)) {
    // The order of a sum can turn infinity into NaN, and a sparse kernel never multiplies by its zeros.
    result.wrong = got == -expected.value || (std::isfinite(got) && !problem.weight.is_sparse());
  } else if (!std::isfinite(got)) {
    result.wrong = !(got * expected.value > 0 && size + allowed > type.largest());
  } else {
    result = {1, error > allowed, error * error, size * size, error / allowed};
  }
  if (result.wrong) result.first_wrong = {row, col, got, expected.value, allowed};
  return result;
}

inline Accuracy check_grid(const Problem& problem, const Tensor& out, const Indices& rows, const Indices& cols) {
  using Block = ReferenceBlock;
  const int64_t across = ceil_div(cols.size(), Block::kCols);
  Accuracy total;
  std::mutex lock;
  parallel_for(ceil_div(rows.size(), Block::kRows) * across, [&](int64_t index) {
    const size_t top = index / across * Block::kRows, left = index % across * Block::kCols;
    const int height = std::min<size_t>(Block::kRows, rows.size() - top), width = std::min<size_t>(Block::kCols, cols.size() - left);
    const Block expected(problem, &rows[top], height, &cols[left], width);
    Accuracy own;
    for (int i = 0; i < height; i++)
      for (int j = 0; j < width; j++) own.merge(compare(problem, out, rows[top + i], cols[left + j], expected(i, j)));
    const std::lock_guard guard(lock);
    total.merge(own);
  });
  return total;
}

// A large problem is checked in its last row and its last column of tiles, in its first row, and in a random row
// of every band. No band crosses the edge of a tile, so every tile is sampled.
inline Accuracy check_values(const Problem& problem, const Tensor& out, bool checks_all, Random random) {
  constexpr double kSmallFlops = 0x1p33;
  constexpr int64_t kLeastBands = 64;
  const int64_t tile_m = problem.manifest["tile"]["m"].integer(1), tile_n = problem.manifest["tile"]["n"].integer(1);
  const int64_t band = checks_all || problem.flops() <= kSmallFlops ? 1 : std::min(tile_m, ceil_div(problem.m, kLeastBands));

  Indices whole_rows, other_rows, all_cols, edge_cols;
  for (int64_t row = 0, sampled = 0; row < problem.m; row++) {
    if (row && row % tile_m % band == 0) sampled = row + random.next() % std::min(band, tile_m - row % tile_m);
    (row == sampled || row >= problem.m - tile_m ? whole_rows : other_rows).push_back(row);
  }
  for (int64_t col = 0; col < problem.n; col++) {
    all_cols.push_back(col);
    if (col >= problem.n - tile_n) edge_cols.push_back(col);
  }
  Accuracy accuracy = check_grid(problem, out, whole_rows, all_cols);
  accuracy.merge(check_grid(problem, out, other_rows, edge_cols));
  return accuracy;
}

template <class Predicate>
int64_t count_elements(const Tensor& tensor, Predicate holds) {
  std::atomic<int64_t> total{0};
  parallel_for(tensor.rows, [&](int64_t row) {
    int64_t count = 0;
    for (int64_t col = 0; col < tensor.cols; col++) count += holds(row, col);
    total += count;
  });
  return total;
}

inline int64_t count_unwritten(const Tensor& out) {
  return count_elements(out, [&](int64_t row, int64_t col) { return out.is_poison(row, col); });
}

inline int64_t count_differences(const Tensor& one, const Tensor& other) {
  return count_elements(one, [&](int64_t row, int64_t col) { return one.bits(row, col) != other.bits(row, col); });
}

inline int64_t count_written_bytes(const std::vector<uint8_t>& bytes) {
  return bytes.size() - std::count(bytes.begin(), bytes.end(), kPoison);
}

// In the guard bands, and in the gaps between lines.
inline int64_t count_stray_bytes(const Tensor& out) {
  int64_t count = count_written_bytes(out.image);
  for (int64_t line = 0; line < out.lines(); line++) count -= count_written_bytes(out.line(line));
  return count;
}

}  // namespace repro
