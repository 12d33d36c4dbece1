// Whether the outputs are right.
#pragma once

#include <mutex>
#include <tuple>

#include "reference.h"

namespace repro {

using Indices = std::vector<int64_t>;

struct Accuracy {
  int64_t checked = 0, wrong = 0;
  double error_squared = 0, size_squared = 0;
  double worst_share = 0;  // of what is allowed
  struct {
    size_t output = SIZE_MAX;
    Place place;
    double got, low, high;

    auto order() const { return std::tuple(output, place.batch, place.row, place.col); }
  } first_wrong = {};

  double relative_error() const { return error_squared ? std::sqrt(error_squared / size_squared) : 0; }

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

inline Accuracy compare(const Outputs& outputs, size_t output, Place place, const Estimate& expected) {
  const Tensor& out = outputs[output];
  const double got = out(place.row, place.col, place.batch), error = got - expected.value;
  const double low = -rounded_up(out.element, -expected.low), high = rounded_up(out.element, expected.high);
  Accuracy result{1, std::isnan(got) ? !expected.may_be_nan : !(low <= got && got <= high)};
  if (std::isfinite(error)) {
    result.error_squared = error * error, result.size_squared = expected.value * expected.value;
    if (error) result.worst_share = std::abs(error / ((error < 0 ? low : high) - expected.value));
  }
  if (result.wrong) result.first_wrong = {output, place, got, low, high};
  return result;
}

inline Accuracy check_block(const Problem& problem, const Part& part, const Outputs& outputs, const Block& block) {
  std::vector<ReferenceSums> sums;
  for (const Weight& weight : part.weights) sums.emplace_back(problem, weight, block);
  Accuracy accuracy;
  for (int i = 0; i < block.height; i++)
    for (int j = 0; j < block.width; j++) {
      Evaluation at{{block.batch, block.rows[i], block.cols[j]}};
      for (size_t weight = 0; weight < sums.size(); weight++) at.sums[weight] = sums[weight](i, j);
      part.evaluate(at);
      at.place.col += part.first_col;
      for (size_t output = 0; output < outputs.size(); output++) accuracy.merge(compare(outputs, output, at.place, at.results[output]));
    }
  return accuracy;
}

inline Accuracy check_grid(const Problem& problem, const Part& part, const Outputs& outputs, const Indices& rows, const Indices& cols) {
  const int64_t down = ceil_div(rows.size(), Block::kRows), across = ceil_div(cols.size(), Block::kCols);
  Accuracy total;
  std::mutex lock;
  parallel_for(problem.batches * down * across, [&](int64_t index) {
    const size_t top = index / across % down * Block::kRows, left = index % across * Block::kCols;
    const int height = std::min<size_t>(Block::kRows, rows.size() - top), width = std::min<size_t>(Block::kCols, cols.size() - left);
    const Accuracy own = check_block(problem, part, outputs, {index / across / down, &rows[top], &cols[left], height, width});
    const std::lock_guard guard(lock);
    total.merge(own);
  });
  return total;
}

// A large problem is checked in its last row and each part's last column of tiles, in its first row, and in a random
// row of every band. No band crosses the edge of a tile, so every tile is sampled.
inline Accuracy check_values(const Problem& problem, const Outputs& outputs, bool checks_all, Random random) {
  constexpr double kSmallFlops = 0x1p33;
  constexpr int64_t kLeastBands = 64;
  const int64_t tile_m = problem.manifest["tile"]["m"].integer(1), tile_n = problem.manifest["tile"]["n"].integer(1);
  const int64_t band = checks_all || problem.flops() <= kSmallFlops ? 1 : std::min(tile_m, ceil_div(problem.m, kLeastBands));

  Indices whole_rows, other_rows;
  for (int64_t row = 0, sampled = 0; row < problem.m; row++) {
    if (row && row % tile_m % band == 0) sampled = row + random.next() % std::min(band, tile_m - row % tile_m);
    (row == sampled || row >= problem.m - tile_m ? whole_rows : other_rows).push_back(row);
  }
  Accuracy accuracy;
  for (const Part& part : problem.parts) {
    Indices cols(part.n);
    std::iota(cols.begin(), cols.end(), 0);
    accuracy.merge(check_grid(problem, part, outputs, whole_rows, cols));
    accuracy.merge(check_grid(problem, part, outputs, other_rows, {cols.end() - std::min(tile_n, part.n), cols.end()}));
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

inline int64_t count_unwritten(const Outputs& outputs) {
  int64_t count = 0;
  for (const Tensor& out : outputs) count += count_elements(out, [&](auto... place) { return out.bits(place...) == out.blank_bits(); });
  return count;
}

inline int64_t count_differences(const Outputs& some, const Outputs& others) {
  int64_t count = 0;
  for (size_t i = 0; i < some.size(); i++)
    count += count_elements(some[i], [&](auto... place) { return some[i].bits(place...) != others[i].bits(place...); });
  return count;
}

inline int64_t count_written_bytes(const std::vector<uint8_t>& bytes) {
  return bytes.size() - std::count(bytes.begin(), bytes.end(), kPoison);
}

// In the guard bands, and in the gaps between lines.
inline int64_t count_stray_bytes(const Outputs& outputs) {
  int64_t count = 0;
  for (const Tensor& out : outputs) {
    count += count_written_bytes(out.image);
    for (int64_t line = 0; line < out.lines(); line++) count -= count_written_bytes(out.line(line));
  }
  return count;
}

}  // namespace repro
