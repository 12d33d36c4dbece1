// The dense mainloop: both operands arrive by TMA, and WGMMA reads both from shared memory.
// Gemm needs only this struct's members, so another weight format is another such struct.
#pragma once

#include "lean/sm90/operand.cuh"
#include "lean/sm90/shapes.cuh"

namespace lean {

template <class Tile, class Cluster,
          template <Major, Major, cute::SM90::GMMA::ScaleIn, cute::SM90::GMMA::ScaleIn> class Atom,
          Major LhsOrder, Major RhsOrder>
struct DenseMainloop {
  using Lhs = OperandTile<Tile::kRows, Tile::kDepth, LhsOrder, Cluster::kCols>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows>;
  using Mma = Atom<LhsOrder, RhsOrder, cute::SM90::GMMA::ScaleIn::One, cute::SM90::GMMA::ScaleIn::One>;

  struct Stage {
    Lhs lhs;
    Rhs rhs;
  };

  static constexpr int kWeightBytesPerStep = Tile::kSwapped ? sizeof(Lhs) : sizeof(Rhs);

  struct Loader {
    typename Lhs::Source lhs;
    typename Rhs::Source rhs;

    LEAN_INLINE Loader(const LeanParams& params, Coord origin)
        : lhs{&params.lhs_map, origin.row, Cluster::col(), Cluster::same_row_mask(), hint(params, Tile::kSwapped)},
          rhs{&params.rhs_map, origin.col, Cluster::row(), Cluster::same_col_mask(), hint(params, !Tile::kSwapped)} {}

    // A weight that is read once should not push the activations out of L2.
    static LEAN_INLINE CacheHint hint(const LeanParams& params, bool is_weight) {
      return is_weight && params.streams_weight ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    }

    LEAN_INLINE void load(Stage& stage, int step, uint64_t* landed) const {
      stage.lhs.load(lhs, step, landed);
      stage.rhs.load(rhs, step, landed);
    }

    LEAN_INLINE void prefetch_weight(int step) const {
      if constexpr (Tile::kSwapped)
        Lhs::prefetch_to_l2(lhs, step);
      else
        Rhs::prefetch_to_l2(rhs, step);
    }
  };

  // Issues one stage's MMAs for the warpgroup whose rows start at `row`.
  static LEAN_INLINE void multiply(const Stage& stage, int row, typename Tile::Accumulators& acc, bool accumulate) {
    const uint64_t lhs = stage.lhs.descriptor() + Lhs::offset(row, 0), rhs = stage.rhs.descriptor();
    LEAN_UNROLL for (int k = 0; k < Tile::kDepth; k += 16)
      LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
        mma(lhs + Lhs::offset(64 * block, k), rhs + Rhs::offset(0, k), acc[block], accumulate || k,
            cute::make_index_sequence<Tile::kCols / 2>{});
  }

 private:
  template <size_t... I>
  static LEAN_INLINE void mma(uint64_t lhs, uint64_t rhs, float* acc, bool accumulate, cute::index_sequence<I...>) {
    Mma::fma(lhs, rhs, acc[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }
};

}  // namespace lean
