// A 2:4 weight in the cp.async kernel. Its metadata is laid out for WGMMA, as in CUTLASS's Sm90GemmSparseConfig,
// whose words are also those that mma.sp takes.
#pragma once

#include "lean/sm80/tile.cuh"

namespace lean {

template <class Tile, class Element_>
class SparseWeight {
  using Values = SwizzledTile<Tile::kRows, Tile::kDepth / 2, 2, Tile::kThreads>;

  // An atom of metadata has 16 rows for each block, with a word for each of four chunks. A stage takes them by halves.
  static constexpr int kAtomRowBytes = 16, kHalves = Tile::kDepth / (2 * kChunkDepth);

 public:
  using Element = Element_;

  struct Stage {
    Values values;
    uint32_t metadata[kHalves][Tile::kRows][2];
  };

  static constexpr bool kIsInMmaOrder = true;
  static constexpr int kMmas = 1;  // for each chunk

  class Loader {
   public:
    LEAN_INLINE Loader(const LeanAsyncParams& params, Coord origin) : params_(params), values_(params.weight, origin.row), row_(origin.row) {}

    // Zeros are not legal metadata, so past either edge the last of it serves again.
    template <bool Ragged>
    LEAN_INLINE void load(Stage& stage, int k_tile, bool is_wanted) const {
      values_.template load<Ragged>(stage.values, k_tile, is_wanted);
      const LeanPitched& atoms = params_.aux_views[0];
      const unsigned slot = threadIdx.x / 16 % kHalves, half = min(k_tile * kHalves + slot, Ragged ? 2u * atoms.height - 1 : ~0u);
      const char* from = atoms.data + half / 2 * atoms.pitch + half % 2 * 8;
      constexpr int kRowsPerPass = Tile::kThreads / kHalves;
      LEAN_UNROLL for (int first = 0; first < Tile::kRows; first += kRowsPerPass) {
        const int row = first + threadIdx.x / (16 * kHalves) * 16 + threadIdx.x % 16;
        const unsigned source_row = min(row_ + row, (params_.rows - 1) | 15);
        copy_8_bytes_async(stage.metadata[slot][row], from + size_t(source_row) * kAtomRowBytes,
                           is_wanted && (kRowsPerPass <= Tile::kRows || row < Tile::kRows));
      }
    }

   private:
    const LeanAsyncParams& params_;
    typename Values::template Loader<> values_;
    int row_;
  };

  struct Fragment {
    uint32_t pairs[4], positions;
  };

  // Holds a chunk of each of a warp's blocks.
  class Reader {
   public:
    // The first two lanes of a quad each supply the positions of half a chunk, for both of the quad's rows.
    LEAN_INLINE Reader(const LeanAsyncParams&, Coord, WarpOrigin warp)
        : start_(Values::offset(warp.row + lane_index() % 16, warp.k + lane_index() / 16 * 16)),
          first_word_(word(warp.row + lane_index() / 4 + lane_index() % 2 * 8, warp.k / kChunkDepth)) {}

    LEAN_INLINE void read(Stage& stage, int block, int chunk) {
      uint32_t* pairs = held_[block].pairs;
      cute::SM75_U32x4_LDSM_N::copy(stage.values.template at<cute::uint128_t>(start_, 16 * block, chunk * kChunkDepth),
                                    pairs[0], pairs[1], pairs[2], pairs[3]);
      held_[block].positions = (stage.metadata[0][0] + first_word_)[word(16 * block, chunk)];
    }

    LEAN_INLINE Fragment fragment(int block) const { return held_[block]; }

   private:
    static LEAN_INLINE int word(int row, int chunk) { return (chunk / 2 * Tile::kRows + row) * 2 + chunk % 2; }

    Fragment held_[Tile::kBlocks];
    unsigned start_;
    int first_word_;
  };

  static LEAN_INLINE void multiply(const Fragment& weights, uint4 tokens, int, float (&acc)[4]) {
#define LEAN_SPARSE_MMA(type)                                                                               \
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type ".f32 "          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"          \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                     \
               : "r"(weights.pairs[0]), "r"(weights.pairs[1]), "r"(weights.pairs[2]), "r"(weights.pairs[3]), \
                 "r"(tokens.x), "r"(tokens.y), "r"(tokens.z), "r"(tokens.w), "r"(weights.positions))
    if constexpr (cute::is_same_v<Element, bf16>) LEAN_SPARSE_MMA("bf16");
    else LEAN_SPARSE_MMA("f16");
#undef LEAN_SPARSE_MMA
  }

  static LEAN_INLINE float accumulator_scale(const LeanAsyncParams&, int, int, int) { return 1.f; }
};

}  // namespace lean
