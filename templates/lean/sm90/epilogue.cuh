// Evaluates the epilogue's expression on a warp's accumulators, in fp32, and rounds once.
#pragma once

#include "lean/sm90/inputs.cuh"
#include "lean/sm90/store.cuh"
#include "pointwise.cuh"

namespace lean {

template <class Tile, class Element, class Expression, class... Inputs>
class Epilogue : Inputs... {
 public:
  using Writer = SlabWriter<Tile>;

  LEAN_INLINE Epilogue(const LeanParams& params, Coord warp_origin)
      : Inputs(params, warp_origin)..., origin_(warp_origin) {}

  LEAN_INLINE void finish(const typename Tile::Accumulators& acc, Writer& writer) const {
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int col = 0; col < Tile::kCols; col += Writer::kSlabCols) {
        const int cols = min(Writer::kSlabCols, Tile::kCols - col);
        uint32_t pairs[Writer::kSlabCols / 4];
        LEAN_UNROLL for (int i = 0; i < Writer::kSlabCols / 8; i++) {
          const int group = col / 8 + i;
          if (8 * i < cols) evaluate(&pairs[2 * i], &acc[block][4 * group], Inputs::at(block, group)...);
        }
        writer.write(pairs, cols, {origin_.row + 64 * block, origin_.col + col});
      }
  }

 private:
  template <class... Float4>
  static LEAN_INLINE void evaluate(uint32_t* pairs, const float* acc, Float4... in) {
    pairs[0] = round_pair<Element>(Expression::evaluate(acc[0], in.x...), Expression::evaluate(acc[1], in.y...));
    pairs[1] = round_pair<Element>(Expression::evaluate(acc[2], in.z...), Expression::evaluate(acc[3], in.w...));
  }

  Coord origin_;
};

}  // namespace lean
