// Evaluates the epilogue's expression on a warp's accumulators, in fp32, and rounds once.
#pragma once

#include "lean/sm90/inputs.cuh"
#include "pointwise.cuh"

namespace lean {

template <class Tile, class Expression, class Outputs, class... Inputs>
class Epilogue;

// Each of `Subtiles` holds the piece of one output that the warp is working on.
template <class Tile, class Expression, class... Subtiles, class... Inputs>
class Epilogue<Tile, Expression, Types<Subtiles...>, Inputs...> : Inputs... {
  // From the first weight's accumulator for an output to the second's.
  static constexpr int kSecondWeightOffset = kWeights == 1 ? 0 : Tile::kInterleavesWeights ? 2 : Tile::kCols / (Tile::kSwapped ? 2 : 4);

  struct Results : Subtiles... {};

 public:
  using Writer = SubtileWriter<Tile>;

  LEAN_INLINE Epilogue(const LeanParams& params, Coord warp_origin) : Inputs(params, warp_origin)..., origin_(warp_origin) {}

  // Inputs other than the TMA residual are fetched one subtile ahead of their use, and the first under the last MMAs.
  LEAN_INLINE void start() { (Inputs::fetch(0), ...); }

  // Recursion rather than loops: the compiler declines to unroll a long one, and then keeps the accumulators in memory.
  template <int Subtile = 0, class ResidualLoader>
  LEAN_INLINE void finish(const typename Tile::Accumulators& acc, ResidualLoader residual_loader, Writer& writer) {
    constexpr int kRow = Tile::row_of_subtile(Subtile), kCol = Tile::col_of_subtile(Subtile), kCols = Tile::cols_in_subtile(Subtile);
    constexpr bool kIsLast = Subtile + 1 == Tile::kSubtiles;
    const Coord origin = {origin_.row + kRow, origin_.col + kCol, origin_.batch, origin_.begin, origin_.end};
    const auto residual = residual_loader.open(Subtile, origin);
    (Inputs::advance(Subtile, residual), ...);
    if constexpr (!kIsLast) (Inputs::fetch(Subtile + 1), ...);
    Results results;
    evaluate_subtile(results, acc[kRow / 64], kRow / 64, kCol / 8, cute::make_index_sequence<kCols / 8>{});
    (writer.write(static_cast<Subtiles&>(results), kCols, origin), ...);
    residual_loader.close(Subtile);
    if constexpr (!kIsLast) finish<Subtile + 1>(acc, residual_loader, writer);
  }

 private:
  template <size_t... I>
  LEAN_INLINE void evaluate_subtile(Results& results, const float* acc, int block, int first_group, cute::index_sequence<I...>) const {
    (read_and_evaluate(results, 2 * I, acc, block, first_group + I), ...);
  }

  LEAN_INLINE void read_and_evaluate(Results& results, int first_pair, const float* acc, int block, int group) const {
    evaluate_group(results, first_pair, acc + 4 * group, Inputs::at(block, group)...);
  }

  template <class... Float4>
  static LEAN_INLINE void evaluate_group(Results& results, int first_pair, const float* acc, Float4... in) {
    evaluate_pair(results, first_pair, acc, float2{in.x, in.y}...);
    if constexpr (Tile::kSubtileRows == 16) evaluate_pair(results, first_pair + 1, acc + 2, float2{in.z, in.w}...);
  }

  template <class... Float2>
  static LEAN_INLINE void evaluate_pair(Results& results, int pair, const float* acc, Float2... in) {
    float left[kOutputs], right[kOutputs];
    Expression::evaluate(left, acc[0], acc[kSecondWeightOffset], in.x...);
    Expression::evaluate(right, acc[1], acc[kSecondWeightOffset + 1], in.y...);
    (static_cast<Subtiles&>(results).put(pair, left[Subtiles::kIndex], right[Subtiles::kIndex]), ...);
  }

  Coord origin_;
};

}  // namespace lean
