// A quantised weight in the cp.async kernel. Its codes, scales and zeros pass through shared memory,
// and each warp dequantises the rows that it multiplies.
#pragma once

#include "lean/sm80/tile.cuh"
#include "lean/weight_format.cuh"

namespace lean {

template <class Tile, class Format>
class MixedWeight {
  using Scale = typename Format::Scale;
  using Codes = SwizzledTile<Tile::kRows, Tile::kDepth * Format::kBits / 8, 1, Tile::kThreads>;

  static constexpr bool kIsGrouped = Format::kIsGrouped;
  static constexpr int kGroupSize = Format::group_size(Tile::kDepth), kGroupsPerStage = Format::groups_in(Tile::kDepth);
  static constexpr int kChunkBytes = kChunkDepth * Format::kBits / 8;

  struct CodesOnly {
    Codes codes;
  };
  struct CodesAndScales : CodesOnly {
    Scale scales[kIsGrouped ? Format::kScaleOperands : 1][kGroupsPerStage][Tile::kRows];
  };

 public:
  using Element = typename Format::Element;
  using Stage = cute::conditional_t<kIsGrouped, CodesAndScales, CodesOnly>;

  // int4 is packed in the MMA's order of K. Plain bytes are not, so the activations follow theirs.
  static constexpr bool kIsInMmaOrder = Format::kBits == 4;
  static constexpr int kMmas = 2;  // for each chunk

  class Loader {
    static constexpr int kPieceRows = 16 / sizeof(Scale), kPieces = Tile::kRows / kPieceRows;

   public:
    LEAN_INLINE Loader(const LeanAsyncParams& params, Coord origin)
        : params_(params),
          codes_(params.weight, origin.row, origin.batch * params.group_pitches[0]),
          second_codes_(params.second_weight, origin.row, origin.batch * params.group_pitches[kWeights - 1]),
          row_(origin.row),
          batch_(origin.batch) {}

    template <bool Ragged>
    LEAN_INLINE void load(Stage& stage, int k_tile, bool is_wanted) const {
      codes_.template load<Ragged>(stage.codes, k_tile, is_wanted);
      if constexpr (kWeights > 1) second_codes_.template load<Ragged>(stage.codes, k_tile, is_wanted);
      if constexpr (kIsGrouped)
        LEAN_UNROLL for (int first = 0; first < kGroupsPerStage; first += Tile::kThreads / kPieces) {
          const int slot = first + threadIdx.x / kPieces, group = unsigned(k_tile) * Tile::kDepth / kGroupSize + slot;
          // Groups past K get zeros, since a stale scale might be NaN.
          const bool exists = !Ragged || group < params_.aux_views[0].height;
          load_scales(stage, slot, group, exists, is_wanted && slot < kGroupsPerStage);
        }
    }

   private:
    LEAN_INLINE void load_scales(Stage& stage, int slot, unsigned group, bool exists, bool is_wanted) const {
      const int row = threadIdx.x % kPieces * kPieceRows, own = row % Tile::kOutRows, weight = row / Tile::kOutRows;
      const int rows = exists ? min(max(params_.rows - row_ - own, 0), kPieceRows) : 0;
      LEAN_UNROLL for (int i = 0; i < Format::kScaleOperands; i++) {
        const LeanPitched& view = weight ? params_.second_aux_views[i] : params_.aux_views[i];
        const char* from = view.data + (batch_ * aux_of(params_, weight)[i].batch_stride + (row_ + own)) * sizeof(Scale) + group * view.pitch;
        copy_async(&stage.scales[i][slot][row], from, rows * sizeof(Scale), is_wanted);
      }
    }

    const LeanAsyncParams& params_;
    typename Codes::template Loader<0, Tile::kOutRows> codes_;
    typename Codes::template Loader<Tile::kOutRows, Tile::kOutRows> second_codes_;
    int row_, batch_;
  };

  // Pair `index` along K of the upper and the lower of a thread's two rows in a block.
  struct Fragment {
    uint32_t pairs[4][2];
  };

  // Holds a chunk of each of a warp's blocks, as it is stored.
  class Reader {
   public:
    LEAN_INLINE Reader(const LeanAsyncParams& params, Coord origin, WarpOrigin warp)
        : row_(warp.row + lane_index() / 4), group_(warp.k / kGroupSize) {
      const int byte = warp.k * Format::kBits / 8;
      start_ = kIsInMmaOrder ? Codes::offset(warp.row + lane_index() % 16, byte) : Codes::offset(row_, byte + lane_index() % 4 * 8);
      LEAN_UNROLL for (int i = 0; i < 2 * Tile::kBlocks; i++) {
        const int weight = kWeights > 1 && row_ + 8 * i >= Tile::kOutRows;
        const int row = min(origin.row + row_ + 8 * i - weight * Tile::kOutRows, params.rows - 1);
        scales_[i / 2][i % 2] = Format::read_scales(aux_of(params, weight), row, origin.batch);
      }
    }

    LEAN_INLINE void read(Stage& stage, int block, int chunk) {
      uint2* codes = codes_[block];
      if constexpr (kIsInMmaOrder)
        cute::SM75_U32x2_LDSM_N::copy(stage.codes.template at<cute::uint128_t>(start_, 16 * block, chunk * kChunkBytes), codes[0].x, codes[1].x);
      LEAN_UNROLL for (int half = 0; half < 2; half++) {
        const int down = 16 * block + 8 * half;
        if constexpr (!kIsInMmaOrder) codes[half] = stage.codes.template at<uint2>(start_, down, chunk * kChunkBytes);
        if constexpr (kIsGrouped)
          if (const int k = chunk * kChunkDepth, group = group_ + k / kGroupSize; k % kGroupSize == 0)
            scales_[block][half] = {stage.scales[0][group][row_ + down], stage.scales[Format::kScaleOperands - 1][group][row_ + down]};
      }
    }

    LEAN_INLINE Fragment fragment(int block) const {
      Fragment result;
      LEAN_UNROLL for (int half = 0; half < 2; half++) {
        const typename Format::template Dequantizer<> dequantize(scales_[block][half]);
        const uint2& codes = codes_[block][half];
        LEAN_UNROLL for (int i = 0; i < 4; i++)
          if constexpr (kIsInMmaOrder) result.pairs[i][half] = dequantize.nibbles(codes.x, i);
          else result.pairs[i][half] = dequantize.bytes(i < 2 ? codes.x : codes.y, i % 2 * 2, i % 2 * 2 + 1);
      }
      return result;
    }

   private:
    uint2 codes_[Tile::kBlocks][2];  // int4 needs only x
    typename Format::ScaleAndZero scales_[Tile::kBlocks][2];
    unsigned start_;
    int row_, group_;
  };

  static LEAN_INLINE void multiply(const Fragment& weights, uint4 tokens, int index, float (&acc)[4]) {
    using Mma = WarpMma<Element>;
    const uint32_t *early = weights.pairs[2 * index], *late = weights.pairs[2 * index + 1];
    Mma::fma(acc[0], acc[1], acc[2], acc[3], early[0], early[1], late[0], late[1], index ? tokens.z : tokens.x,
             index ? tokens.w : tokens.y, acc[0], acc[1], acc[2], acc[3]);
  }

  static LEAN_INLINE float accumulator_scale(const LeanAsyncParams& params, int weight, int row, int batch) {
    return Format::accumulator_scale(Format::read_scales(aux_of(params, weight), row, batch));
  }

 private:
  static LEAN_INLINE const LeanMatrix* aux_of(const LeanAsyncParams& params, int weight) { return weight ? params.second_aux : params.aux; }
};

}  // namespace lean
