// The dense mainloop: both operands arrive by TMA, and WGMMA reads both from shared memory.
// Gemm needs only this struct's members, so another weight format is another such struct.
#pragma once

#include "lean/sm90/operand.cuh"
#include "lean/sm90/pipeline.cuh"

namespace lean {

template <class Tile, class Cluster,
          template <Major, Major, cute::SM90::GMMA::ScaleIn, cute::SM90::GMMA::ScaleIn> class Atom,
          Major LhsOrder, Major RhsOrder>
struct DenseMainloop {
  using Lhs = OperandTile<Tile::kRows, Tile::kDepth, LhsOrder, Cluster::kCols>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows>;
  using Mma = Atom<LhsOrder, RhsOrder, cute::SM90::GMMA::ScaleIn::One, cute::SM90::GMMA::ScaleIn::One>;
  using Ring = Pipeline<Tile, Cluster>;

  struct Stage {
    Lhs lhs;
    Rhs rhs;
  };

  static constexpr int kSideMaps = 0;
  static constexpr int kWeightBytesPerStep = Tile::kSwapped ? sizeof(Lhs) : sizeof(Rhs);

  struct Loader {
    typename Lhs::Source lhs;
    typename Rhs::Source rhs;

    LEAN_INLINE Loader(const LeanParams& params, Coord origin)
        : lhs{&params.lhs_map, origin.row, Cluster::col(), Cluster::same_row_mask(), hint(params, Tile::kSwapped)},
          rhs{&params.rhs_map, origin.col, Cluster::row(), Cluster::same_col_mask(), hint(params, !Tile::kSwapped)} {}

    static LEAN_INLINE CacheHint hint(const LeanParams& params, bool is_weight) {
      return is_weight ? weight_hint(params) : CacheHint::EVICT_NORMAL;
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

  // One warp's part in one tile.
  struct Multiplier {
    const LeanParams& params;
    int row;

    LEAN_INLINE Multiplier(const LeanParams& params, Coord, int warp) : params(params), row(Tile::first_row_of_warpgroup(warp)) {}

    // Keeps one stage's MMAs in flight behind the next. Returns the stage that is still being read.
    LEAN_INLINE int issue(const Stage* stages, Ring& ring, typename Ring::Cursor& cursor, int steps,
                          typename Tile::Accumulators& acc) const {
      int previous = 0, step = 0;
      _Pragma("unroll 1") do {
        bool holding = step > 0;
        if (params.is_memory_bound && holding) {
          // The next stage is likely still in flight, so let the producer refill the last one meanwhile.
          // Testing its barrier instead could split the warpgroup, which WGMMA's waits do not allow.
          cute::warpgroup_wait<0>();
          ring.release(previous);
          holding = false;
        }
        ring.wait(cursor);
        cute::warpgroup_arrive();
        multiply(stages[cursor.stage], row, acc, step > 0);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (holding) ring.release(previous);
        previous = cursor.stage;
        cursor.advance();
      } while (++step < steps);
      return previous;
    }

    LEAN_INLINE void finish(typename Tile::Accumulators&) const {}
  };

 private:
  // Issues one stage's MMAs for the warpgroup whose rows start at `row`.
  static LEAN_INLINE void multiply(const Stage& stage, int row, typename Tile::Accumulators& acc, bool accumulate) {
    const uint64_t lhs = stage.lhs.descriptor() + Lhs::offset(row, 0), rhs = stage.rhs.descriptor();
    LEAN_UNROLL for (int k = 0; k < Tile::kDepth; k += 16)
      LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
        mma(lhs + Lhs::offset(64 * block, k), rhs + Rhs::offset(0, k), acc[block], accumulate || k,
            cute::make_index_sequence<Tile::kCols / 2>{});
  }

  template <size_t... I>
  static LEAN_INLINE void mma(uint64_t lhs, uint64_t rhs, float* acc, bool accumulate, cute::index_sequence<I...>) {
    Mma::fma(lhs, rhs, acc[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }
};

}  // namespace lean
