// The dense mainloop: both operands arrive by TMA, and WGMMA reads both from shared memory.
// Gemm needs only this struct's members, so another weight format is another such struct.
#pragma once

#include "lean/sm90/copies.cuh"
#include "lean/sm90/operand.cuh"
#include "lean/sm90/promotion.cuh"
#include "lean/sm90/scheduler.cuh"

namespace lean {

// FP8 partial sums may be `promoted` to fp32 as they grow, or `overlapped`, which promotes them under the next MMAs.
// Integer accumulators are exact, and are `converted` to fp32 unless they are the result.
enum class Accumulation { plain, promoted, overlapped, converted, integers };

template <class Tile, class Cluster, class Mma, Major LhsOrder, Major RhsOrder, int Bytes, Accumulation kAccumulation>
struct DenseMainloop {
  using Lhs = OperandTile<Tile::kRows, Tile::kDepth, LhsOrder, Cluster::kCols, Bytes, Tile::kRowsPerOutput, Tile::kInterleavesWeights>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows, Bytes, Tile::kColsPerOutput>;
  using MainloopPipeline = Pipeline<Tile, Cluster>;
  using Accumulators = typename Tile::Accumulators;

  struct Operands {
    Lhs lhs;
    Rhs rhs;
  };
  struct OperandsAndScales : Operands {
    BlockScales<Tile> scales;
  };
  using Stage = cute::conditional_t<kIsBlockScaled != 0, OperandsAndScales, Operands>;

  static LEAN_INLINE auto& tokens_in(Stage& stage) {
    if constexpr (Tile::kSwapped) return stage.rhs;
    else return stage.lhs;
  }

  static constexpr int kScaleMaps = 0;
  static constexpr int kWeightBytesPerStage = Tile::kSwapped ? sizeof(Lhs) : sizeof(Rhs);

  struct Loader {
    typename Lhs::Source lhs;
    typename Rhs::Source rhs;

    LEAN_INLINE Loader(const LeanParams& params, Coord origin)
        : lhs(source<Lhs>(params, Tile::kSwapped, origin.row, Cluster::col(), Cluster::same_row_mask(), origin)),
          rhs(source<Rhs>(params, !Tile::kSwapped, origin.col, Cluster::row(), Cluster::same_col_mask(), origin)) {}

    template <class Operand>
    static LEAN_INLINE typename Operand::Source source(const LeanParams& params, bool is_weight, int origin, int slice,
                                                       uint16_t multicast_mask, Coord tile) {
      if (is_weight) return {params.b_maps, origin, slice, multicast_mask, weight_hint(params), tile.batch * params.b_varies, tile.begin, tile.end};
      return {&params.a_map, origin, slice, multicast_mask, CacheHint::EVICT_NORMAL, tile.batch * params.a_varies, tile.begin, tile.end};
    }

    LEAN_INLINE void load(Stage& stage, int k_tile, uint64_t* barrier) const {
      if constexpr (Tile::kSwapped || !kCopiesTokens) stage.lhs.load(lhs, k_tile, barrier);
      if constexpr (!Tile::kSwapped || !kCopiesTokens) stage.rhs.load(rhs, k_tile, barrier);
    }

    LEAN_INLINE void prefetch_weight(int k_tile) const {
      if constexpr (Tile::kSwapped)
        Lhs::prefetch_to_l2(lhs, k_tile);
      else
        Rhs::prefetch_to_l2(rhs, k_tile);
    }
  };

  // One warp's part in one tile.
  class Multiplier {
   public:
    LEAN_INLINE Multiplier(const LeanParams& params, const WorkTile&, int warp)
        : params_(params), row_(Tile::first_row_of_warpgroup(warp)) {}

    // Returns the stage that has yet to be released.
    LEAN_INLINE int issue(const Stage* stages, MainloopPipeline& pipeline, typename MainloopPipeline::State& state, int k_tiles,
                          Accumulators& acc) const {
      const auto read_factors = [&](int stage, int run, int block) {
        if constexpr (kIsBlockScaled) return factors_in(stages[stage], run, block);
        else return Unscaled{};
      };
      if constexpr (kAccumulation == Accumulation::promoted) {
        return multiply_and_promote<Tile, Tile::kDepth / kRunDepth>(pipeline, state, k_tiles, acc, [&](int stage, int, int run, int block, auto& partial) {
          multiply<1, kRunDepth>(stages[stage], block, run * kRunDepth, &partial, false);
        }, read_factors);
      } else if constexpr (kAccumulation == Accumulation::overlapped) {
        return overlap_and_promote<Tile>(pipeline, state, k_tiles, acc, [&](int stage, auto& partial) {
          multiply<1, kRunDepth>(stages[stage], 0, 0, &partial, false);
        }, read_factors);
      } else {
        return issue_ahead(stages, pipeline, state, k_tiles, acc);
      }
    }

    LEAN_INLINE void finish(Accumulators& acc) const {
      if constexpr (kAccumulation == Accumulation::converted) Tile::each(acc, [](float& sum) { sum = __float_as_int(sum); });
    }

   private:
    static constexpr int kMmaDepth = 32 / Bytes, kRunDepth = 4 * kMmaDepth;  // CUTLASS promotes as often
    using Register = cute::conditional_t<kAccumulation == Accumulation::converted || kAccumulation == Accumulation::integers, uint32_t, float>;

    template <class ScaledStage>
    static LEAN_INLINE auto factors_in(const ScaledStage& stage, int run, int block) {
      return typename BlockScales<Tile>::Factors(stage.scales, run, block);
    }

    LEAN_INLINE int issue_ahead(const Stage* stages, MainloopPipeline& pipeline, typename MainloopPipeline::State& state, int k_tiles,
                                Accumulators& acc) const {
      int previous = 0, k_tile = 0;
      _Pragma("unroll 1") do {
        const bool holding = wait_for_stage(params_, pipeline, state, previous, k_tile);
        multiply<Tile::kBlocks, Tile::kDepth>(stages[state.stage], 0, 0, acc, k_tile > 0);
        cute::warpgroup_wait<1>();
        if (holding) pipeline.release(previous);
        previous = state.stage;
        state.advance();
      } while (++k_tile < k_tiles);
      return previous;
    }

    template <int Blocks, int Depth>
    LEAN_INLINE void multiply(const Stage& stage, int first_block, int first_k, float (*acc)[Tile::kCols / 2], bool accumulate) const {
      const uint64_t lhs = stage.lhs.descriptor() + Lhs::offset(row_, 0), rhs = stage.rhs.descriptor();
      cute::warpgroup_arrive();
      LEAN_UNROLL for (int k = 0; k < Depth; k += kMmaDepth)
        LEAN_UNROLL for (int block = 0; block < Blocks; block++)
          mma(lhs + Lhs::offset(Tile::kRowsBetweenBlocks * (first_block + block), first_k + k), rhs + Rhs::offset(0, first_k + k), acc[block], accumulate || k,
              cute::make_index_sequence<Tile::kCols / 2>{});
      cute::warpgroup_commit_batch();
    }

    template <size_t... I>
    static LEAN_INLINE void mma(uint64_t lhs, uint64_t rhs, float* acc, bool accumulate, cute::index_sequence<I...>) {
      Mma::fma(lhs, rhs, reinterpret_cast<Register&>(acc[I])..., cute::SM90::GMMA::ScaleOut(accumulate));
    }

    const LeanParams& params_;
    int row_;
  };
};

}  // namespace lean
