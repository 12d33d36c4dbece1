// The mixed mainloop. The weight is the MMA's left operand, since only that one can come from registers:
// TMA brings its codes, scales and zeros, and each warp dequantises the rows that it multiplies.
#pragma once

#include "lean/sm90/codes.cuh"
#include "lean/sm90/operand.cuh"
#include "lean/sm90/pipeline.cuh"

namespace lean {

// A slice is the part of K that is dequantised while the MMAs of the one before it run.
template <class Tile, class Cluster, class Mma, Major CodeOrder, Major RhsOrder, class Format, int SliceDepth>
struct MixedMainloop {
  static_assert(Tile::kSwapped && Cluster::kCols == 1, "the weight is on the left, and too small to be worth sharing");
  static_assert(Tile::kBlocks == 1, "a second block's fragments make ptxas serialise the MMAs");
  using Codes = CodeTile<Tile::kRows, Tile::kDepth, Format::kBits, CodeOrder>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, RhsOrder, Cluster::kRows>;
  using Ring = Pipeline<Tile, Cluster>;

  static constexpr bool kIsGrouped = Format::kIsGrouped;
  static constexpr int kGroupSize = Format::group_size(Tile::kDepth), kGroupsPerStep = Format::groups_in(Tile::kDepth);
  static constexpr int kSideMaps = kIsGrouped ? Format::kSides : 0;
  static constexpr int kWeightBytesPerStep = sizeof(Codes);

  struct Operands {
    Rhs rhs;
    Codes codes;
  };
  struct alignas(128) Side {
    typename Format::Scale of[kGroupsPerStep][Tile::kOutRows];
  };
  struct OperandsAndSides : Operands {
    Side sides[kWeights][kIsGrouped ? kSideMaps : 1];
  };
  using Stage = cute::conditional_t<kIsGrouped, OperandsAndSides, Operands>;

  struct Loader {
    const LeanParams* params;
    typename Rhs::Source rhs;
    int row;
    CacheHint hint;

    LEAN_INLINE Loader(const LeanParams& params, Coord origin)
        : params(&params),
          rhs{&params.a_map, origin.col, Cluster::row(), Cluster::same_col_mask(), CacheHint::EVICT_NORMAL},
          row(origin.row),
          hint(weight_hint(params)) {}

    static LEAN_INLINE int group(int step) { return unsigned(step) * Tile::kDepth / kGroupSize; }

    LEAN_INLINE void load(Stage& stage, int step, uint64_t* landed) const {
      LEAN_UNROLL for (int i = 0; i < kWeights; i++) {
        stage.codes.load(params->b_maps + i, i, row, step, hint, landed);
        if constexpr (kIsGrouped)
          LEAN_UNROLL for (int side = 0; side < kSideMaps; side++)
            cute::SM90_TMA_LOAD_2D::copy(params->side_maps[i] + side, landed, uint64_t(hint), &stage.sides[i][side], row, group(step));
      }
      stage.rhs.load(rhs, step, landed);
    }

    LEAN_INLINE void prefetch_weight(int step) const {
      LEAN_UNROLL for (int i = 0; i < kWeights; i++) {
        Codes::prefetch_to_l2(params->b_maps + i, row, step, hint);
        LEAN_UNROLL for (int side = 0; side < kSideMaps; side++) prefetch_box(params->side_maps[i] + side, row, group(step), hint);
      }
    }
  };

  // One warp's part in one tile.
  class Multiplier {
    static constexpr int kChunks = SliceDepth / 32, kSlices = Tile::kDepth / SliceDepth;
    static_assert(kSlices % 2 == 0, "the two sets of fragments alternate");

    struct Slice {
      typename Codes::Chunk chunks[kChunks];
      typename Format::Sides sides[kChunks][2];
    };
    using Fragments = uint32_t[2 * kChunks][4];

   public:
    LEAN_INLINE Multiplier(const LeanParams& params, Coord origin, int warp) : row_(Tile::first_row_of_warp(warp)) {
      LEAN_UNROLL for (int half = 0; half < 2; half++)
        row_sides_[half] = Format::read_sides(params.sides[half % kWeights], min(origin.row + row(half), params.rows - 1));
    }

    // Returns the stage that the last MMAs are still reading.
    LEAN_INLINE int issue(const Stage* stages, Ring& ring, typename Ring::Cursor& cursor, int steps,
                          typename Tile::Accumulators& acc) const {
      const unsigned start = Codes::start_of_thread(row_);
      Fragments fragments[2];
      int previous = 0, step = 0;
      _Pragma("unroll 1") do {
        const Stage& stage = stages[cursor.stage];
        ring.wait(cursor);
        Slice slice = {};
        read(stage, start, 0, slice);
        LEAN_UNROLL for (int i = 0; i < kSlices; i++) {
          const Slice current = slice;
          if (i + 1 < kSlices) read(stage, start, (i + 1) * SliceDepth, slice);
          dequantize(current, fragments[i % 2]);
          multiply(fragments[i % 2], stage.rhs.descriptor(), i * SliceDepth, acc[0], step > 0 || i);
          cute::warpgroup_wait<1>();  // frees the other fragments
          if (i == 0 && step > 0) ring.release(previous);
        }
        previous = cursor.stage;
        cursor.advance();
      } while (++step < steps);
      return previous;
    }

    LEAN_INLINE void finish(typename Tile::Accumulators& acc) const {
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 4; i++) {
        float &upper = acc[0][i / 2 * 4 + i % 2], &lower = (&upper)[2];
        upper *= Format::sum_factor(row_sides_[0]), lower *= Format::sum_factor(row_sides_[1]);
        Codes::restore_rows(upper, lower);
      }
    }

   private:
    LEAN_INLINE int row(int half) const { return row_ + Codes::row_of_thread(half); }

    // `slice` holds the one before, whose last scales may still apply.
    LEAN_INLINE void read(const Stage& stage, unsigned start, int first_k, Slice& slice) const {
      LEAN_UNROLL for (int chunk = 0; chunk < kChunks; chunk++) {
        const int k = first_k + 32 * chunk;
        slice.chunks[chunk] = stage.codes.read(start, k);
        LEAN_UNROLL for (int half = 0; half < 2; half++)
          slice.sides[chunk][half] = k % kGroupSize ? slice.sides[(chunk + kChunks - 1) % kChunks][half]
                                                    : read_sides(stage, k / kGroupSize, half);
      }
    }

    LEAN_INLINE typename Format::Sides read_sides(const Stage& stage, int group, int half) const {
      if constexpr (kIsGrouped) {
        const Side* sides = stage.sides[half % kWeights];
        return {sides[0].of[group][row(half)], sides[kSideMaps - 1].of[group][row(half)]};
      } else {
        return row_sides_[half];
      }
    }

    static LEAN_INLINE void dequantize(const Slice& slice, Fragments& fragments) {
      LEAN_UNROLL for (int k16 = 0; k16 < 2 * kChunks; k16++)
        LEAN_UNROLL for (int i = 0; i < 4; i++) {
          const typename Format::template Dequantizer<> dequantizer(slice.sides[k16 / 2][i % 2]);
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
    typename Format::Sides row_sides_[2];
  };
};

}  // namespace lean
