// The 2:4 mainloop. The weight is the MMA's left operand, and WGMMA reads its kept values from shared memory.
// Their positions come from registers, as metadata in the layout of CUTLASS's Sm90GemmSparseConfig.
#pragma once

#include "lean/sm90/operand.cuh"
#include "lean/sm90/promotion.cuh"
#include "lean/sm90/scheduler.cuh"

#include <cute/arch/mma_sm90_gmma_sparse.hpp>

namespace lean {

// The metadata of one stage, in atoms of 64 rows by 128 of K. A shallower stage brings a whole atom, and uses half.
template <int Rows, int Depth, int Bytes>
struct MetadataTile {
  static constexpr int kAtomRows = 64, kAtomDepth = 128, kRowBytes = 16, kAtoms = (Depth + kAtomDepth - 1) / kAtomDepth;
  static constexpr int kMmaDepth = 64 / Bytes;

  char atoms[kAtoms][Rows * kRowBytes];

  // Past K, the last atom serves again: the values there are zeros, and any positions will do.
  static LEAN_INLINE const char* source(const LeanParams& params, int row, int k_tile, int atom) {
    const LeanMatrix& metadata = params.aux[0][0];
    const int depth = min(unsigned(k_tile) * Depth / kAtomDepth + atom, params.last_atom);
    return static_cast<const char*>(metadata.data) + depth * metadata.col_stride + row * size_t(kRowBytes);
  }

  // Stream-K's last tile does not move back, and so may reach past the last atom of rows.
  static LEAN_INLINE int own_bytes(const LeanParams& params, int row) {
    return min(min(Rows, (params.rows - row + kAtomRows - 1) / kAtomRows * kAtomRows) * kRowBytes, params.atom_bytes);
  }

  // The barrier expects the same bytes for every tile, so rows that do not exist get those of the first rows.
  LEAN_INLINE void load(const LeanParams& params, int row, int k_tile, CacheHint hint, uint64_t* barrier) {
    const int own = own_bytes(params, row);
    LEAN_UNROLL for (int i = 0; i < kAtoms; i++) {
      load_bytes(atoms[i], source(params, row, k_tile, i), own, hint, barrier);
      if (own < params.atom_bytes) load_bytes(atoms[i] + own, source(params, 0, k_tile, i), params.atom_bytes - own, hint, barrier);
    }
  }

  static LEAN_INLINE void prefetch_to_l2(const LeanParams& params, int row, int k_tile, CacheHint hint) {
    LEAN_UNROLL for (int i = 0; i < kAtoms; i++) prefetch_bytes(source(params, row, k_tile, i), own_bytes(params, row), hint);
  }

  // Where a thread's first word is, for the warp whose rows start at `row`. With 16-bit values, two lanes of each
  // quad supply half of K for both of its rows. With 8-bit ones, each lane supplies half of K for one row.
  static LEAN_INLINE int start_of_thread(int row) {
    const int lane = lane_index();
    return (row + lane / 4 + lane % 2 * 8) * kRowBytes + (Bytes == 1 ? lane / 2 % 2 * 4 : 0);
  }

  // The words for Count MMAs in a row, from the one `down` rows on that starts at `k`.
  template <int Count>
  LEAN_INLINE void read(int start, int down, int k, uint32_t (&words)[Count]) const {
    constexpr int kPitch = Bytes == 1 ? 8 : 4;
    const char* first = atoms[Depth > kAtomDepth ? k / kAtomDepth : 0] + start + down * kRowBytes;
    first = static_cast<const char*>(__builtin_assume_aligned(first + k % kAtomDepth / kMmaDepth * kPitch, Bytes == 1 ? 4 : 4 * Count));
    LEAN_UNROLL for (int i = 0; i < Count; i++) words[i] = *reinterpret_cast<const uint32_t*>(first + i * kPitch);
  }
};

template <class Tile, class Cluster, class Mma, int Bytes, bool Promotes>
struct SparseMainloop {
  static_assert(Tile::kSwapped, "the weight is on the left");
  using Values = OperandTile<Tile::kRows, Tile::kDepth / 2, Major::K, Cluster::kCols, Bytes>;
  using Rhs = OperandTile<Tile::kCols, Tile::kDepth, Major::K, Cluster::kRows, Bytes>;
  using Metadata = MetadataTile<Tile::kRows, Tile::kDepth, Bytes>;
  using MainloopPipeline = Pipeline<Tile, Cluster>;
  using Accumulators = typename Tile::Accumulators;

  struct Stage {
    Values values;
    Rhs rhs;
    Metadata metadata;
  };

  static constexpr int kScaleMaps = 0;
  static constexpr int kWeightBytesPerStage = sizeof(Values) + sizeof(Metadata);

  struct Loader {
    const LeanParams* params;
    typename Values::Source values;
    typename Rhs::Source rhs;

    LEAN_INLINE Loader(const LeanParams& params, Coord origin)
        : params(&params),
          values{params.b_maps, origin.row, Cluster::col(), Cluster::same_row_mask(), weight_hint(params)},
          rhs{&params.a_map, origin.col, Cluster::row(), Cluster::same_col_mask(), CacheHint::EVICT_NORMAL} {}

    LEAN_INLINE void load(Stage& stage, int k_tile, uint64_t* barrier) const {
      stage.values.load(values, k_tile, barrier);
      stage.metadata.load(*params, values.origin, k_tile, values.hint, barrier);
      stage.rhs.load(rhs, k_tile, barrier);
    }

    LEAN_INLINE void prefetch_weight(int k_tile) const {
      Values::prefetch_to_l2(values, k_tile);
      Metadata::prefetch_to_l2(*params, values.origin, k_tile, values.hint);
    }
  };

  // One warp's part in one tile. An MMA owns its metadata until it ends.
  class Multiplier {
    static constexpr int kHalfDepth = Tile::kDepth / 2, kMmas = kHalfDepth / Metadata::kMmaDepth;
    using State = typename MainloopPipeline::State;

   public:
    LEAN_INLINE Multiplier(const LeanParams& params, const WorkTile& work, int warp)
        : params_(params), row_(Tile::first_row_of_warpgroup(warp)), start_(Metadata::start_of_thread(Tile::first_row_of_warp(warp))),
          k_begin_(work.k_begin) {}

    // Returns the stage that has yet to be released.
    LEAN_INLINE int issue(const Stage* stages, MainloopPipeline& pipeline, State& state, int k_tiles, Accumulators& acc) const {
      if constexpr (Promotes) {
        return multiply_and_promote<Tile, 1>(pipeline, state, k_tiles, acc, [&](int stage, int k_tile, int, int block, auto& partial) {
          uint32_t words[2][1][kMmas];
          LEAN_UNROLL for (int half = 0; half < 2; half++) multiply_half(stages[stage], k_tile, half, block, words[half], &partial, half);
        });
      } else {
        return issue_ahead(stages, pipeline, state, k_tiles, acc);
      }
    }

    LEAN_INLINE void finish(Accumulators&) const {}

   private:
    // A stage is issued in two halves, and the metadata of one is read while the other runs.
    LEAN_INLINE int issue_ahead(const Stage* stages, MainloopPipeline& pipeline, State& state, int k_tiles, Accumulators& acc) const {
      uint32_t words[2][Tile::kBlocks][kMmas];
      int previous = 0, k_tile = 0;
      _Pragma("unroll 1") do {
        const bool holding = wait_for_stage(params_, pipeline, state, previous, k_tile);
        LEAN_UNROLL for (int half = 0; half < 2; half++) {
          multiply_half(stages[state.stage], k_tile, half, 0, words[half], acc, half || k_tile > 0);
          cute::warpgroup_wait<1>();
          if (half == 0 && holding) pipeline.release(previous);
        }
        previous = state.stage;
        state.advance();
      } while (++k_tile < k_tiles);
      return previous;
    }

    template <int Blocks>
    LEAN_INLINE void multiply_half(const Stage& stage, int k_tile, int half, int first_block, uint32_t (&words)[Blocks][kMmas],
                                   float (*acc)[Tile::kCols / 2], bool accumulate) const {
      // A split's start follows from the CTA's rank, so it need not be held through the mainloop.
      const int k_begin = Cluster::kSplits > 1 ? Cluster::k_begin(params_.k_tiles) : k_begin_;
      const int atom_k = Tile::kDepth < Metadata::kAtomDepth ? (k_begin + k_tile) % 2 * Tile::kDepth : 0;
      LEAN_UNROLL for (int block = 0; block < Blocks; block++)
        stage.metadata.read(start_, 64 * (first_block + block), atom_k + half * kHalfDepth, words[block]);
      const uint64_t values = stage.values.descriptor() + Values::offset(row_, 0), rhs = stage.rhs.descriptor();
      LEAN_UNROLL for (int block = 0; block < Blocks; block++)
        LEAN_UNROLL for (int i = 0; i < kMmas; i++) cute::warpgroup_fence_operand(words[block][i]);
      cute::warpgroup_arrive();
      LEAN_UNROLL for (int i = 0; i < kMmas; i++)
        LEAN_UNROLL for (int block = 0; block < Blocks; block++) {
          const int k = half * kHalfDepth + i * Metadata::kMmaDepth;
          mma(values + Values::offset(64 * (first_block + block), k / 2), rhs + Rhs::offset(0, k), words[block][i], acc[block],
              accumulate || i, cute::make_index_sequence<Tile::kCols / 2>{});
        }
      cute::warpgroup_commit_batch();
    }

    template <size_t... I>
    static LEAN_INLINE void mma(uint64_t values, uint64_t rhs, uint32_t word, float* acc, bool accumulate, cute::index_sequence<I...>) {
      Mma::fma(values, rhs, acc[I]..., word, cute::SM90::GMMA::ScaleOut(accumulate));
    }

    const LeanParams& params_;
    int row_, start_, k_begin_;
  };
};

}  // namespace lean
