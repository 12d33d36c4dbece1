// A dense 16-bit weight in the cp.async kernel, contiguous along K or along N.
#pragma once

#include "lean/sm80/tile.cuh"

namespace lean {

template <class Tile, class Element_, bool IsKMajor, int Alignment>
class DenseWeight {
  static_assert(IsKMajor || kWeights == 1, "the weights of a gated kernel are contiguous along K");

 public:
  using Element = Element_;
  using Stage = OperandTile<Tile::kRows, Tile, IsKMajor, Alignment>;

  static constexpr bool kIsInMmaOrder = true;
  static constexpr int kMmas = 2;  // for each chunk

 private:
  // Each weight of a gated kernel fills half of the tile.
  class KMajorLoader {
   public:
    LEAN_INLINE KMajorLoader(const LeanAsyncParams& params, Coord origin) : first_(params.weight, origin.row), second_(params.second_weight, origin.row) {}

    template <bool Ragged>
    LEAN_INLINE void load(Stage& stage, int k_tile, bool is_wanted) const {
      first_.template load<Ragged>(stage, k_tile, is_wanted);
      if constexpr (kWeights > 1) second_.template load<Ragged>(stage, k_tile, is_wanted);
    }

   private:
    typename Stage::template Loader<0, Tile::kOutRows> first_;
    typename Stage::template Loader<Tile::kOutRows, Tile::kOutRows> second_;
  };

  struct NMajorLoader : Stage::TransposedLoader {
    LEAN_INLINE NMajorLoader(const LeanAsyncParams& params, Coord origin) : Stage::TransposedLoader(params.weight, origin.row) {}
  };

 public:
  using Loader = cute::conditional_t<IsKMajor, KMajorLoader, NMajorLoader>;

  // The left operand of each MMA: the upper and the lower 8 rows of a block by the first 8 of K, then by the next 8.
  struct Fragment {
    uint4 pairs[kMmas];
  };

  // Holds a chunk of each of a warp's blocks.
  class Reader {
   public:
    // Each 8 lanes point ldmatrix at one of those four squares.
    LEAN_INLINE Reader(const LeanAsyncParams&, Coord, WarpOrigin warp) {
      const int line = lane_index() % 8, row = warp.row + lane_index() / 8 % 2 * 8, k = warp.k + lane_index() / 16 * 8;
      start_ = IsKMajor ? Stage::offset(row + line, 2 * k) : Stage::offset(k + line, 2 * row);
    }

    LEAN_INLINE void read(Stage& stage, int block, int chunk) {
      LEAN_UNROLL for (int mma = 0; mma < kMmas; mma++)
        held_[block].pairs[mma] = read_squares<IsKMajor>(stage, start_, 16 * block, kChunkDepth * chunk + 16 * mma);
    }

    LEAN_INLINE Fragment fragment(int block) const { return held_[block]; }

   private:
    Fragment held_[Tile::kBlocks];
    unsigned start_;
  };

  static LEAN_INLINE void multiply(const Fragment& weights, uint4 tokens, int index, float (&acc)[4]) {
    const uint4& left = weights.pairs[index];
    WarpMma<Element>::fma(acc[0], acc[1], acc[2], acc[3], left.x, left.y, left.z, left.w, index ? tokens.z : tokens.x,
                          index ? tokens.w : tokens.y, acc[0], acc[1], acc[2], acc[3]);
  }

  static LEAN_INLINE float accumulator_scale(const LeanAsyncParams&, int, int, int) { return 1.f; }
};

}  // namespace lean
