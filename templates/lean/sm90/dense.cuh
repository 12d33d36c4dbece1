// The dense mainloop: both operands arrive by TMA, and WGMMA reads both from shared memory.
// Gemm needs only this struct's members, so another weight format is another such struct.
#pragma once

#include "lean/sm90/operand.cuh"
#include "lean/sm90/pipeline.cuh"

namespace lean {

// WGMMA keeps only about 14 bits while it sums FP8 products, so they may be promoted to fp32 after each stage.
// Integers are summed exactly, and then converted unless they are the result.
enum class Sums { plain, promoted, converted, integers };

template <class Tile, class Cluster, class Mma, Major LhsOrder, Major RhsOrder, int Bytes, Sums kSums>
struct DenseMainloop {
  static_assert(!Tile::kSwapped || kWeights == 1, "gated weights are on the right");
  using Lhs = OperandTile<Tile::kRows, Tile::kDepth, LhsOrder, Cluster::kCols, Bytes>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows, Bytes, kWeights>;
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
      if constexpr (kSums == Sums::promoted) return issue_and_promote(stages, ring, cursor, steps, acc);
      else return issue_ahead(stages, ring, cursor, steps, acc);
    }

    LEAN_INLINE void finish(Accumulators& acc) const {
      if constexpr (kSums == Sums::converted) Tile::each(acc, [](float& sum) { sum = __float_as_int(sum); });
    }

   private:
    static constexpr int kMmaDepth = 32 / Bytes;
    using Sum = cute::conditional_t<kSums == Sums::converted || kSums == Sums::integers, uint32_t, float>;

    // Keeps one stage's MMAs in flight behind the next.
    LEAN_INLINE int issue_ahead(const Stage* stages, Ring& ring, typename Ring::Cursor& cursor, int steps, Accumulators& acc) const {
      int previous = 0, step = 0;
      _Pragma("unroll 1") do {
        bool holding = step > 0;
        if (params_.is_memory_bound && holding) {
          // The next stage is likely still in flight, so let the producer refill the last one meanwhile.
          // Testing its barrier instead could split the warpgroup, which WGMMA's waits do not allow.
          cute::warpgroup_wait<0>();
          ring.release(previous);
          holding = false;
        }
        ring.wait(cursor);
        cute::warpgroup_arrive();
        LEAN_UNROLL for (int k = 0; k < Tile::kDepth; k += kMmaDepth)
          LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) multiply(stages[cursor.stage], block, k, acc[block], step > 0 || k);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (holding) ring.release(previous);
        previous = cursor.stage;
        cursor.advance();
      } while (++step < steps);
      return previous;
    }

    // One block at a time, so that only one needs a second set of registers. While this warpgroup adds, the other multiplies.
    LEAN_INLINE int issue_and_promote(const Stage* stages, Ring& ring, typename Ring::Cursor& cursor, int steps, Accumulators& acc) const {
      Tile::each(acc, [](float& total) { total = 0; });
      float sums[Tile::kCols / 2];
      int previous, step = 0;
      _Pragma("unroll 1") do {
        ring.wait(cursor);
        LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) {
          LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]);
          cute::warpgroup_arrive();
          LEAN_UNROLL for (int k = 0; k < Tile::kDepth; k += kMmaDepth) multiply(stages[cursor.stage], block, k, sums, k);
          cute::warpgroup_commit_batch();
          cute::warpgroup_wait<0>();
          if (block == Tile::kBlocks - 1 && step + 1 < steps) ring.release(cursor.stage);
          LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[block][i] += sums[i];
        }
        previous = cursor.stage;
        cursor.advance();
      } while (++step < steps);
      return previous;
    }

    LEAN_INLINE void multiply(const Stage& stage, int block, int k, float* sums, bool accumulate) const {
      const uint64_t lhs = stage.lhs.descriptor() + Lhs::offset(row_, 0), rhs = stage.rhs.descriptor();
      mma(lhs + Lhs::offset(64 * block, k), rhs + Rhs::offset(0, k), sums, accumulate, cute::make_index_sequence<Tile::kCols / 2>{});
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
