// Whether the outputs are right.
#pragma once

#include <mutex>
#include <tuple>

#include "reference.h"

namespace repro {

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

  std::string describe_first_wrong(const Outputs& outputs) const {
    const auto& [output, place, got, low, high] = first_wrong;
    const std::string batch = outputs[output].batches > 1 ? format("%ld, ", place.batch) : "";
    return format("%s[%s%ld, %ld] = %.10g, and should be %.10g to %.10g", outputs[output].name.c_str(), batch.c_str(),
                  place.row, place.col, got, low, high);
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

inline Accuracy compare(const Outputs& outputs, const std::vector<Evaluation>& expected) {
  Accuracy accuracy;
  for (const Evaluation& at : expected)
    for (size_t output = 0; output < outputs.size(); output++) accuracy.merge(compare(outputs, output, at.place, at.results[output]));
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

inline int64_t count_written_bytes(const uint8_t* first, size_t bytes) { return bytes - std::count(first, first + bytes, kPoison); }

// In the guard bands, and in the gaps between lines.
inline int64_t count_stray_bytes(const Outputs& outputs) {
  int64_t count = 0;
  for (const Tensor& out : outputs) {
    const uint8_t* first = &out.image[out.start];
    count += count_written_bytes(out.image.data(), out.start) + count_written_bytes(first + out.span_bytes(), kGuardBytes);
    if (out.span_bytes() == out.value_bytes()) continue;
    count += count_written_bytes(first, out.span_bytes());
    for (int64_t line = 0; line < out.lines(); line++) count -= count_written_bytes(out.line(line).data(), out.width() * out.element.bytes);
  }
  return count;
}

}  // namespace repro
