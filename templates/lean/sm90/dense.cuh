// The dense mainloop: both operands arrive by TMA, and WGMMA reads both from shared memory.
// Gemm needs only this struct's members, so another weight format is another such struct.
#pragma once

#include "lean/sm90/consuming.cuh"
#include "lean/sm90/operand.cuh"

namespace lean {

// FP8 sums may be promoted to fp32 as they grow. Integers are exact, and are converted unless they are the result.
enum class Sums { plain, promoted, overlapped, converted, integers };

template <class Tile, class Cluster, class Mma, Major LhsOrder, Major RhsOrder, int Bytes, Sums kSums>
struct DenseMainloop {
  using Lhs = OperandTile<Tile::kRows, Tile::kDepth, LhsOrder, Cluster::kCols, Bytes, Tile::kRowsPerOutput, (Tile::kRowsPerOutput > 1)>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows, Bytes, Tile::kColsPerOutput>;
  using Ring = Pipeline<Tile, Cluster>;
  using Accumulators = typename Tile::Accumulators;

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
        : lhs(source<Lhs>(params, Tile::kSwapped, origin.row, Cluster::col(), Cluster::same_row_mask(), origin.batch)),
          rhs(source<Rhs>(params, !Tile::kSwapped, origin.col, Cluster::row(), Cluster::same_col_mask(), origin.batch)) {}

    template <class Operand>
    static LEAN_INLINE typename Operand::Source source(const LeanParams& params, bool is_weight, int origin, int slice,
                                                       uint16_t sharers, int batch) {
      if (is_weight) return {params.b_maps, origin, slice, sharers, weight_hint(params), batch * params.b_varies};
      return {&params.a_map, origin, slice, sharers, CacheHint::EVICT_NORMAL, batch * params.a_varies};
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
  class Multiplier {
   public:
    LEAN_INLINE Multiplier(const LeanParams& params, Coord, int warp) : params_(params), row_(Tile::first_row_of_warpgroup(warp)) {}

    // Returns the stage that has yet to be released.
    LEAN_INLINE int issue(const Stage* stages, Ring& ring, typename Ring::Cursor& cursor, int steps, Accumulators& acc) const {
      if constexpr (kSums == Sums::promoted) {
        return multiply_and_promote<Tile, Tile::kDepth / kRunDepth>(ring, cursor, steps, acc, [&](int stage, int, int run, int block, auto& sums) {
          multiply<1, kRunDepth>(stages[stage], block, run * kRunDepth, &sums, false);
        });
      } else if constexpr (kSums == Sums::overlapped) {
        return overlap_and_promote<Tile>(ring, cursor, steps, acc, [&](int stage, auto& sums) {
          multiply<1, kRunDepth>(stages[stage], 0, 0, &sums, false);
        });
      } else {
        return issue_ahead(stages, ring, cursor, steps, acc);
      }
    }

    LEAN_INLINE void finish(Accumulators& acc) const {
      if constexpr (kSums == Sums::converted) Tile::each(acc, [](float& sum) { sum = __float_as_int(sum); });
    }

   private:
    static constexpr int kMmaDepth = 32 / Bytes, kRunDepth = 4 * kMmaDepth;  // CUTLASS promotes as often
    using Sum = cute::conditional_t<kSums == Sums::converted || kSums == Sums::integers, uint32_t, float>;

    LEAN_INLINE int issue_ahead(const Stage* stages, Ring& ring, typename Ring::Cursor& cursor, int steps, Accumulators& acc) const {
      int previous = 0, step = 0;
      _Pragma("unroll 1") do {
        const bool holding = wait_for_stage(params_, ring, cursor, previous, step);
        multiply<Tile::kBlocks, Tile::kDepth>(stages[cursor.stage], 0, 0, acc, step > 0);
        cute::warpgroup_wait<1>();
        if (holding) ring.release(previous);
        previous = cursor.stage;
        cursor.advance();
      } while (++step < steps);
      return previous;
    }

    template <int Blocks, int Depth>
    LEAN_INLINE void multiply(const Stage& stage, int first_block, int first_k, float (*sums)[Tile::kCols / 2], bool accumulate) const {
      const uint64_t lhs = stage.lhs.descriptor() + Lhs::offset(row_, 0), rhs = stage.rhs.descriptor();
      cute::warpgroup_arrive();
      LEAN_UNROLL for (int k = 0; k < Depth; k += kMmaDepth)
        LEAN_UNROLL for (int block = 0; block < Blocks; block++)
          mma(lhs + Lhs::offset(64 * (first_block + block), first_k + k), rhs + Rhs::offset(0, first_k + k), sums[block], accumulate || k,
              cute::make_index_sequence<Tile::kCols / 2>{});
      cute::warpgroup_commit_batch();
    }

    template <size_t... I>
    static LEAN_INLINE void mma(uint64_t lhs, uint64_t rhs, float* sums, bool accumulate, cute::index_sequence<I...>) {
      Mma::fma(lhs, rhs, reinterpret_cast<Sum&>(sums[I])..., cute::SM90::GMMA::ScaleOut(accumulate));
    }

    const LeanParams& params_;
    int row_;
  };
};

}  // namespace lean
