// The mainloop for W4A16 and W8A16. The weight is the MMA's left operand, since only that one can come from registers:
// TMA loads its codes, scales and zero points, and each warp dequantises the rows that it multiplies.
#pragma once

#include "lean/sm90/operand.cuh"
#include "lean/sm90/pipeline.cuh"
#include "lean/sm90/scheduler.cuh"
#include "lean/weight_format.cuh"

namespace lean {

// A tile of codes in shared memory: how TMA fills it and how a warp reads it.
// Like OperandTile, a series of panels made of swizzled rows, but a row may be shorter than 128 bytes.
template <int Rows, int Depth, int Bits, Major Order>
struct CodeTile {
  static constexpr bool kIsKMajor = Order == Major::K;
  static constexpr int kSmemRows = kIsKMajor ? Rows : Depth, kWidth = (kIsKMajor ? Depth : Rows) * Bits / 8;
  static constexpr int kSmemRowBytes = kWidth < 128 ? kWidth : 128, kPanels = kWidth / kSmemRowBytes;
  static constexpr int kPanelBytes = kSmemRows * kSmemRowBytes;
  static_assert(kIsKMajor || Bits == 8, "int4 is packed along K");
  static_assert(kIsKMajor || kWeights == 1);
  // From a thread's upper row to its lower one. In a gated tile, that is the same row of the second weight.
  static constexpr int kRowsApart = kWeights > 1 ? Rows / 2 : 8;

  alignas(1024) char panels[kPanels][kPanelBytes];

  static LEAN_INLINE int x(int row, int k_tile, int panel) { return (kIsKMajor ? k_tile * kWidth : row) + panel * kSmemRowBytes; }
  static LEAN_INLINE int y(int row, int k_tile) { return kIsKMajor ? row : k_tile * Depth; }

  LEAN_INLINE void load(const LeanTensorMap* map, int weight, int row, int k_tile, int batch, CacheHint hint, uint64_t* barrier) {
    LEAN_UNROLL for (int p = 0; p < kPanels; p++)
      load_box<false>(panels[p] + weight * kPanelBytes / 2, map, x(row, k_tile, p), y(row, k_tile), batch, 0, hint, barrier);
  }

  static LEAN_INLINE void prefetch_to_l2(const LeanTensorMap* map, int row, int k_tile, int batch, CacheHint hint) {
    LEAN_UNROLL for (int p = 0; p < kPanels; p++) prefetch_box(map, x(row, k_tile, p), y(row, k_tile), batch, hint);
  }

  // Which of its warp's rows a thread feeds to the MMA's upper or lower half. A transposing
  // ldmatrix moves two bytes at a time, so a tile that is not K-major gives it two adjacent rows.
  static LEAN_INLINE int row_of_thread(int half) {
    return kIsKMajor ? lane_index() / 4 + (kWeights > 1 ? 0 : 8 * half) : lane_index() / 4 * 2 + half;
  }

  // A thread's share of 16 rows by 32 of K.
  struct Chunk {
    uint32_t words[Bits == 4 ? 2 : kIsKMajor ? 8 : 4];

    // For k = 8 * index + 2 * (lane % 4) and the next.
    template <class Dequantizer>
    LEAN_INLINE uint32_t pair(const Dequantizer& dequantize, int half, int index) const {
      if constexpr (Bits == 4) return dequantize.nibbles(words[half], index);
      else if constexpr (kIsKMajor) return dequantize.bytes(words[2 * index + half], 0, 1);
      else return dequantize.bytes(words[index], half, half + 2);
    }
  };

  // Where a thread's first chunk is, for the warp whose rows start at `row`.
  static LEAN_INLINE unsigned start_of_thread(int row) {
    const int lane = lane_index();
    if constexpr (Bits == 4) return offset(row + (kWeights > 1 ? lane % 8 + lane / 8 % 2 * kRowsApart : lane % 16), 0);
    else if constexpr (kIsKMajor) return offset(row + lane / 4, lane % 4 * 2);
    else return offset(lane, row);
  }

  // The chunk that is `k` further on. That is a constant, and ends up in the instructions.
  LEAN_INLINE Chunk read(unsigned start, int k) const {
    Chunk chunk;
    uint32_t* w = chunk.words;
    if constexpr (Bits == 4) {
      cute::SM75_U32x2_LDSM_N::copy(at<cute::uint128_t>(start, 0, k / 2), w[0], w[1]);
    } else if constexpr (kIsKMajor) {
      // ldmatrix would give a thread four adjacent codes, and WGMMA fixes the order of K.
      LEAN_UNROLL for (int i = 0; i < 8; i++) w[i] = at<uint16_t>(start, i % 2 * kRowsApart, k + i / 2 * 8);
    } else {
      cute::SM75_U16x8_LDSM_T::copy(at<cute::uint128_t>(start, k, 0), w[0], w[1], w[2], w[3]);
    }
    return chunk;
  }

  // Trades a thread's accumulators for rows `row_of_thread(half)` for those of the rows that the epilogue expects.
  static LEAN_INLINE void restore_rows(float& upper, float& lower) {
    if constexpr (!kIsKMajor) {
      const int quad = lane_index() / 4, holder = quad / 2 * 4 + lane_index() % 4;
      const bool is_odd = quad % 2, is_late = quad >= 4;
      const float first = __shfl_sync(~0u, is_late ? lower : upper, holder + 16 * is_odd);
      const float second = __shfl_sync(~0u, is_late ? upper : lower, holder + 16 * !is_odd);
      upper = is_odd ? second : first, lower = is_odd ? first : second;
    }
  }

 private:
  static LEAN_INLINE unsigned offset(unsigned smem_row, unsigned byte) {
    return swizzled<kSmemRowBytes>(byte / kSmemRowBytes * kPanelBytes + smem_row * kSmemRowBytes + byte % kSmemRowBytes);
  }

  // The swizzle repeats every eight rows, and touches only the bits that count 16 bytes within a row.
  template <class T>
  LEAN_INLINE const T& at(unsigned start, int smem_rows, int bytes) const {
    const int fixed = bytes / kSmemRowBytes * kPanelBytes + smem_rows * kSmemRowBytes + bytes % 16;
    return *reinterpret_cast<const T*>(panels[0] + (start ^ bytes % kSmemRowBytes / 16 * 16) + fixed);
  }
};

// A slice is the part of K that is dequantised while the MMAs of the one before it run.
// A narrow tile has fewer accumulators than a slice has weights, so it `ScalesSums` of each slice in their place.
template <class Tile, class Cluster, class Mma, Major CodeOrder, Major RhsOrder, class Format, int SliceDepth, bool ScalesSums>
struct MixedMainloop {
  static_assert(Tile::kSwapped && Cluster::kCols == 1, "the weight is on the left, and too small to be worth sharing");
  static_assert(Tile::kBlocks == 1, "a second block's fragments make ptxas serialise the MMAs");
  using Codes = CodeTile<Tile::kRows, Tile::kDepth, Format::kBits, CodeOrder>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows>;
  using MainloopPipeline = Pipeline<Tile, Cluster>;

  static constexpr bool kIsGrouped = Format::kIsGrouped;
  static constexpr int kGroupSize = Format::group_size(Tile::kDepth), kGroupsPerStage = Format::groups_in(Tile::kDepth);
  static constexpr int kScaleMaps = kIsGrouped ? Format::kScaleOperands : 0;
  static constexpr int kWeightBytesPerStage = sizeof(Codes);

  struct Operands {
    Rhs rhs;
    Codes codes;
  };
  struct alignas(128) ScaleTile {
    typename Format::Scale of[kGroupsPerStage][Tile::kOutRows];
  };
  struct OperandsAndScales : Operands {
    ScaleTile scales[kWeights][kIsGrouped ? kScaleMaps : 1];
  };
  using Stage = cute::conditional_t<kIsGrouped, OperandsAndScales, Operands>;

  static LEAN_INLINE Rhs& tokens_in(Stage& stage) { return stage.rhs; }

  struct Loader {
    const LeanParams* params;
    typename Rhs::Source rhs;
    int row, batch;
    CacheHint hint;

    LEAN_INLINE Loader(const LeanParams& params, Coord origin)
        : params(&params),
          rhs{&params.a_map, origin.col, Cluster::row(), Cluster::same_col_mask(), CacheHint::EVICT_NORMAL},
          row(origin.row),
          batch(origin.batch * params.b_varies),
          hint(weight_hint(params)) {}

    static LEAN_INLINE int group(int k_tile) { return unsigned(k_tile) * Tile::kDepth / kGroupSize; }

    LEAN_INLINE void load(Stage& stage, int k_tile, uint64_t* barrier) const {
      LEAN_UNROLL for (int i = 0; i < kWeights; i++) {
        stage.codes.load(params->b_maps + i, i, row, k_tile, batch, hint, barrier);
        if constexpr (kIsGrouped)
          LEAN_UNROLL for (int which = 0; which < kScaleMaps; which++)
            load_box<false>(&stage.scales[i][which], params->aux_maps[i] + which, row, group(k_tile), batch, 0, hint, barrier);
      }
      if constexpr (!kCopiesTokens) stage.rhs.load(rhs, k_tile, barrier);
    }

    LEAN_INLINE void prefetch_weight(int k_tile) const {
      LEAN_UNROLL for (int i = 0; i < kWeights; i++) {
        Codes::prefetch_to_l2(params->b_maps + i, row, k_tile, batch, hint);
        LEAN_UNROLL for (int which = 0; which < kScaleMaps; which++) prefetch_box(params->aux_maps[i] + which, row, group(k_tile), batch, hint);
      }
    }
  };

  // One warp's part in one tile.
  class Multiplier {
    static constexpr int kChunks = SliceDepth / 32, kSlices = Tile::kDepth / SliceDepth;
    static_assert(kSlices % 2 == 0, "the two sets of fragments alternate");

    struct Slice {
      typename Codes::Chunk chunks[kChunks];
      typename Format::ScaleAndZero scales[kChunks][2];
    };
    using Fragments = uint32_t[2 * kChunks][4];

    // One slice's products, before they are scaled.
    struct Partial {
      float sums[Tile::kCols / 2], scales[2];

      LEAN_INLINE void add_to(float* acc) {
        LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[i] += scales[i / 2 % 2] * sums[i];
      }
    };
    static_assert(!ScalesSums || (Format::kScaleCanWait && kIsGrouped && kGroupSize >= SliceDepth));

   public:
    LEAN_INLINE Multiplier(const LeanParams& params, const WorkTile& work, int warp) : row_(Tile::first_row_of_warp(warp)) {
      LEAN_UNROLL for (int half = 0; half < 2; half++)
        channel_scales_[half] = Format::read_scales(params.aux[half % kWeights], min(work.m + row(half), params.rows - 1), work.group);
    }

    // Returns the stage that the last MMAs are still reading.
    LEAN_INLINE int issue(const Stage* stages, MainloopPipeline& pipeline, typename MainloopPipeline::State& state, int k_tiles,
                          typename Tile::Accumulators& acc) const {
      const unsigned start = Codes::start_of_thread(row_);
      Fragments fragments[2];
      Partial partial = {};
      if constexpr (ScalesSums) Tile::each(acc, [](float& sum) { sum = 0; });
      int previous = 0, k_tile = 0;
      _Pragma("unroll 1") do {
        const Stage& stage = stages[state.stage];
        pipeline.wait(state);
        Slice slice = {};
        read(stage, start, 0, slice);
        LEAN_UNROLL for (int i = 0; i < kSlices; i++) {
          const Slice current = slice;
          if (i + 1 < kSlices) read(stage, start, (i + 1) * SliceDepth, slice);
          dequantize(current, fragments[i % 2]);
          if constexpr (ScalesSums) {
            // The MMAs of a narrow tile ended while this slice was dequantised.
            cute::warpgroup_wait<0>();
            partial.add_to(acc[0]);
            LEAN_UNROLL for (int half = 0; half < 2; half++) partial.scales[half] = float(current.scales[0][half].scale);
            LEAN_UNROLL for (int j = 0; j < Tile::kCols / 2; j++) cute::warpgroup_fence_operand(partial.sums[j]);
            multiply(fragments[i % 2], stage.rhs.descriptor(), i * SliceDepth, partial.sums, false);
          } else {
            multiply(fragments[i % 2], stage.rhs.descriptor(), i * SliceDepth, acc[0], k_tile > 0 || i);
            cute::warpgroup_wait<1>();  // frees the other fragments
          }
          if (i == 0 && k_tile > 0) pipeline.release(previous);
        }
        previous = state.stage;
        state.advance();
      } while (++k_tile < k_tiles);
      if constexpr (ScalesSums) cute::warpgroup_wait<0>(), partial.add_to(acc[0]);
      return previous;
    }

    LEAN_INLINE void finish(typename Tile::Accumulators& acc) const {
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 4; i++) {
        float &upper = acc[0][i / 2 * 4 + i % 2], &lower = (&upper)[2];
        upper *= Format::accumulator_scale(channel_scales_[0]), lower *= Format::accumulator_scale(channel_scales_[1]);
        Codes::restore_rows(upper, lower);
      }
    }

   private:
    LEAN_INLINE int row(int half) const { return row_ + Codes::row_of_thread(half); }

    // On entry `slice` holds the previous slice, whose last scales may still apply.
    LEAN_INLINE void read(const Stage& stage, unsigned start, int first_k, Slice& slice) const {
      LEAN_UNROLL for (int chunk = 0; chunk < kChunks; chunk++) {
        const int k = first_k + 32 * chunk;
        slice.chunks[chunk] = stage.codes.read(start, k);
        LEAN_UNROLL for (int half = 0; half < 2; half++)
          slice.scales[chunk][half] = k % kGroupSize ? slice.scales[(chunk + kChunks - 1) % kChunks][half]
                                                    : read_scales(stage, k / kGroupSize, half);
      }
    }

    LEAN_INLINE typename Format::ScaleAndZero read_scales(const Stage& stage, int group, int half) const {
      if constexpr (kIsGrouped) {
        const ScaleTile* scales = stage.scales[half % kWeights];
        return {scales[0].of[group][row(half)], scales[kScaleMaps - 1].of[group][row(half)]};
      } else {
        return channel_scales_[half];
      }
    }

    static LEAN_INLINE void dequantize(const Slice& slice, Fragments& fragments) {
      LEAN_UNROLL for (int k16 = 0; k16 < 2 * kChunks; k16++)
        LEAN_UNROLL for (int i = 0; i < 4; i++) {
          const typename Format::template Dequantizer<Format::kScaleOperands && !Format::kScalesAccumulators && !ScalesSums> dequantizer(slice.scales[k16 / 2][i % 2]);
          fragments[k16][i] = slice.chunks[k16 / 2].pair(dequantizer, i % 2, k16 % 2 * 2 + i / 2);
          cute::warpgroup_fence_operand(fragments[k16][i]);
        }
    }

    static LEAN_INLINE void multiply(const Fragments& fragments, uint64_t rhs, int first_k, float* acc, bool accumulate) {
      cute::warpgroup_arrive();
      LEAN_UNROLL for (int k16 = 0; k16 < 2 * kChunks; k16++)
        mma(fragments[k16], rhs + Rhs::offset(0, first_k + 16 * k16), acc, accumulate || k16,
            cute::make_index_sequence<Tile::kCols / 2>{});
      cute::warpgroup_commit_batch();
    }

    template <size_t... I>
    static LEAN_INLINE void mma(const uint32_t* lhs, uint64_t rhs, float* acc, bool accumulate, cute::index_sequence<I...>) {
      Mma::fma(lhs[0], lhs[1], lhs[2], lhs[3], rhs, acc[I]..., cute::SM90::GMMA::ScaleOut(accumulate));
    }

    int row_;
    typename Format::ScaleAndZero channel_scales_[2];
  };
};

}  // namespace lean
