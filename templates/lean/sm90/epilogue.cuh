// Evaluates the epilogue's expression on a warp's accumulators, in fp32, and rounds once.
#pragma once

#include "lean/sm90/matrix_inputs.cuh"
#include "lean/sm90/store.cuh"
#include "pointwise.cuh"

namespace lean {

template <class Tile, class Expression, class Outputs, class... Inputs>
class Epilogue;

// Each of `Slabs` holds the piece of one output that the warp is working on.
template <class Tile, class Expression, class... Slabs, class... Inputs>
class Epilogue<Tile, Expression, Types<Slabs...>, Inputs...> : Inputs... {
  // From the first weight's sum for an output to the second's.
  static constexpr int kSumsApart = kWeights == 1 ? 0 : Tile::kSwapped ? 2 : Tile::kCols / 4;

  struct Results : Slabs... {};

 public:
  using Writer = SlabWriter<Tile>;

  LEAN_INLINE Epilogue(const LeanParams& params, Coord warp_origin) : Inputs(params, warp_origin)..., origin_(warp_origin) {}

  // Inputs that are not delivered are fetched one slab ahead of their use, and the first under the last MMAs.
  LEAN_INLINE void start() { (Inputs::fetch(0), ...); }

  // Recursion rather than loops: the compiler declines to unroll a long one, and then keeps the sums in memory.
  template <int Slab = 0, class Delivery>
  LEAN_INLINE void finish(const typename Tile::Accumulators& acc, Delivery delivery, Writer& writer) {
    constexpr int kRow = Tile::row_of_slab(Slab), kCol = Tile::col_of_slab(Slab), kCols = Tile::cols_in_slab(Slab);
    constexpr bool kIsLast = Slab + 1 == Tile::kSlabs;
    const Coord origin = {origin_.row + kRow, origin_.col + kCol, origin_.batch};
    const auto delivered = delivery.open(Slab, origin);
    (Inputs::advance(Slab, delivered), ...);
    if constexpr (!kIsLast) (Inputs::fetch(Slab + 1), ...);
    Results results;
    evaluate_slab(results, acc[kRow / 64], kRow / 64, kCol / 8, cute::make_index_sequence<kCols / 8>{});
    (writer.write(static_cast<Slabs&>(results), kCols, origin), ...);
    delivery.close(Slab);
    if constexpr (!kIsLast) finish<Slab + 1>(acc, delivery, writer);
  }

 private:
  template <size_t... I>
  LEAN_INLINE void evaluate_slab(Results& results, const float* acc, int block, int first_group, cute::index_sequence<I...>) const {
    (read_and_evaluate(results, 2 * I, acc, block, first_group + I), ...);
  }

  LEAN_INLINE void read_and_evaluate(Results& results, int first_pair, const float* acc, int block, int group) const {
    evaluate_group(results, first_pair, acc + 4 * group, Inputs::at(block, group)...);
  }

  template <class... Float4>
  static LEAN_INLINE void evaluate_group(Results& results, int first_pair, const float* acc, Float4... in) {
    evaluate_pair(results, first_pair, acc, float2{in.x, in.y}...);
    if constexpr (Tile::kSlabRows == 16) evaluate_pair(results, first_pair + 1, acc + 2, float2{in.z, in.w}...);
  }

  template <class... Float2>
  static LEAN_INLINE void evaluate_pair(Results& results, int pair, const float* acc, Float2... in) {
    float left[kOutputs], right[kOutputs];
    Expression::evaluate(left, acc[0], acc[kSumsApart], in.x...);
    Expression::evaluate(right, acc[1], acc[kSumsApart + 1], in.y...);
    (static_cast<Slabs&>(results).put(pair, left[Slabs::kIndex], right[Slabs::kIndex]), ...);
  }

  Coord origin_;
};

}  // namespace lean
