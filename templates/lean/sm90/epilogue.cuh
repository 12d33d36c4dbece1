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
  static constexpr int kSlabCols = Tile::kSlabCols, kSlabsAcross = (Tile::kOutCols + kSlabCols - 1) / kSlabCols;
  // From the first weight's sum for an output to the second's.
  static constexpr int kSumsApart = kWeights == 1 ? 0 : Tile::kSwapped ? 2 : Tile::kCols / 4;

  struct Results : Slabs... {};

 public:
  using Writer = SlabWriter<Tile>;

  LEAN_INLINE Epilogue(const LeanParams& params, Coord warp_origin) : Inputs(params, warp_origin)..., origin_(warp_origin) {}

  // Inputs are fetched one slab ahead of their use, and the first under the last MMAs.
  LEAN_INLINE void start() { fetch(0); }

  LEAN_INLINE void finish(const typename Tile::Accumulators& acc, Writer& writer) {
    LEAN_UNROLL for (int slab = 0; slab < Tile::kBlocks * kSlabsAcross; slab++) {
      const int block = slab / kSlabsAcross, col = slab % kSlabsAcross * kSlabCols, cols = min(kSlabCols, Tile::kOutCols - col);
      (Inputs::advance(), ...);
      if (slab + 1 < Tile::kBlocks * kSlabsAcross) fetch(slab + 1);
      Results results;
      LEAN_UNROLL for (int i = 0; i < kSlabCols / 8; i++) {
        const int group = col / 8 + i;
        if (8 * i < cols) evaluate(results, i, &acc[block][4 * group], Inputs::at(block, group)...);
      }
      (writer.write(static_cast<Slabs&>(results), cols, {origin_.row + 64 * block, origin_.col + col, origin_.batch}), ...);
    }
  }

 private:
  LEAN_INLINE void fetch(int slab) { (Inputs::fetch(slab / kSlabsAcross, slab % kSlabsAcross * kSlabCols), ...); }

  template <class... Float4>
  static LEAN_INLINE void evaluate(Results& results, int group, const float* acc, Float4... in) {
    evaluate_pair(results, 2 * group, acc, float2{in.x, in.y}...);
    if constexpr (Tile::kSlabRows == 16) evaluate_pair(results, 2 * group + 1, acc + 2, float2{in.z, in.w}...);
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
