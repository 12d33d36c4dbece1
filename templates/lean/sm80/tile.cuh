// How the cp.async kernel divides the output among CTAs and warps, and how its operands lie in shared memory.
#pragma once

#include "lean/groups.cuh"
#include "lean/sm80/atoms.cuh"

namespace lean {

// A warp multiplies blocks of 16 rows by groups of 8 columns, a chunk of K at a time.
constexpr int kChunkDepth = 32;

struct WarpOrigin {
  int row, col, k;
};

// The Splits warps that share a part of the output divide each stage's depth.
template <int Rows, int Cols, int Depth, int Stages, int WarpsDown, int WarpsAcross, int Splits>
struct WarpTiling {
  static constexpr int kRows = Rows, kCols = Cols, kDepth = Depth, kStages = Stages;
  static constexpr int kWarpsAcross = WarpsAcross, kSplits = Splits, kThreads = 32 * WarpsDown * WarpsAcross * Splits;
  static constexpr int kWarpRows = Rows / WarpsDown, kWarpCols = Cols / WarpsAcross, kWarpDepth = Depth / Splits;
  static constexpr int kBlocks = kWarpRows / 16, kGroups = kWarpCols / 8, kChunks = kWarpDepth / kChunkDepth;

  static constexpr int kOutRows = Rows / kWeights;  // the upper half of a gated tile is the first weight's

  using Accumulators = float[kBlocks][kGroups][4];

  // Tiles are numbered down each column of a raster group, so those that run together share operands in L2.
  static LEAN_INLINE Coord origin_of_cta(const LeanAsyncParams& params) {
    const unsigned tiles_per_group = params.raster_group * params.tiles_across;
    const unsigned top = cta_index(params) / tiles_per_group * params.raster_group, within = cta_index(params) % tiles_per_group;
    const unsigned height = min(params.raster_group, params.tiles_down - top);
    return {int((top + within % height) * kOutRows), int(within / height * Cols)};
  }

  // Within the tile.
  static LEAN_INLINE WarpOrigin origin_of_warp() {
    const unsigned warp = threadIdx.x / 32;
    return {int(warp % WarpsDown * kWarpRows), int(warp / WarpsDown % WarpsAcross * kWarpCols),
            int(warp / (WarpsDown * WarpsAcross) % Splits * kWarpDepth)};
  }
};

// An operand's tile in shared memory: rows of Width elements, whose 16-byte pieces are swizzled. They are contiguous in
// global memory too, where they start on multiples of Alignment bytes. Width is a power of two.
template <int Rows, int Width, int ElementBytes, int Threads, int Alignment = 16>
class SwizzledTile {
  static constexpr int kRowBytes = Width * ElementBytes, kPieces = kRowBytes / 16, kPieceWidth = 16 / ElementBytes;
  static constexpr int kRowsPerPass = Threads / kPieces;

 public:
  static LEAN_INLINE unsigned offset(unsigned row, unsigned byte) { return row * kRowBytes + (byte ^ swizzle(row)); }

  // What lies `rows` and `bytes` on from an `offset`. They are constants, and adding them must not carry
  // within a row or within eight rows.
  template <class T>
  LEAN_INLINE T& at(unsigned start, int rows, int bytes) {
    return *reinterpret_cast<T*>(bytes_ + (start ^ swizzle(rows) ^ bytes % 128) + (rows * kRowBytes + bytes / 128 * 128));
  }

  // For rows that run along K. A thread copies the same piece of several rows. It skips rows past the edge, since whatever
  // shared memory holds there reaches only outputs that do not exist. It fills `Count` of the tile's rows, from row `First` on.
  template <int First = 0, int Count = Rows>
  class Loader {
   public:
    LEAN_INLINE Loader(const LeanPitched& source, int first_row, long long bytes_to_group = 0) : source_(source) {
      const int row = threadIdx.x / kPieces;
      from_ = source.data + bytes_to_group + (first_row + row) * source.pitch + 16 * piece();
      to_ = offset(row, 16 * piece());
      rows_left_ = min(source.height - first_row, Count) - row;
    }

    // Only a Ragged tile may reach past K, where it gets zeros.
    template <bool Ragged>
    LEAN_INLINE void load(SwizzledTile& tile, int k_tile, bool is_wanted) const {
      const int width = Ragged ? width_of_piece(source_, k_tile) : kPieceWidth;
      const int rows = is_wanted ? rows_left_ : 0;
      const char* from = from_ + size_t(unsigned(k_tile)) * kRowBytes;
      LEAN_UNROLL for (int row = 0; row < Count; row += kRowsPerPass, from += kRowsPerPass * source_.pitch)
        copy_piece<Alignment>(&tile.template at<char>(to_, First + row, 0), from, width * ElementBytes, row < rows);
    }

   private:
    const LeanPitched& source_;
    const char* from_;
    unsigned to_;
    int rows_left_;
  };

  // The same for the tokens of one group, which may lie anywhere in `a`.
  class GroupLoader {
    static constexpr int kPasses = (Rows + kRowsPerPass - 1) / kRowsPerPass;

   public:
    LEAN_INLINE GroupLoader(const LeanAsyncParams& params, Coord origin) : source_(params.activations) {
      const int row = threadIdx.x / kPieces, end = min(origin.end, origin.col + Rows);
      to_ = offset(row, 16 * piece());
      LEAN_UNROLL for (int i = 0; i < kPasses; i++) rows_[i] = source_row_before(params.routing, origin.col + row + i * kRowsPerPass, end);
    }

    template <bool Ragged>
    LEAN_INLINE void load(SwizzledTile& tile, int k_tile, bool is_wanted) const {
      const int width = Ragged ? width_of_piece(source_, k_tile) : kPieceWidth;
      const char* column = source_.data + size_t(unsigned(k_tile)) * kRowBytes + 16 * piece();
      LEAN_UNROLL for (int i = 0; i < kPasses; i++) {
        const char* from;  // formed here, or the compiler would hold 64 bits for each row
        asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(rows_[i]), "r"(unsigned(source_.pitch)), "l"(column));
        copy_async(&tile.template at<char>(to_, i * kRowsPerPass, 0), from, width * ElementBytes, is_wanted && rows_[i] >= 0);
      }
    }

   private:
    const LeanPitched& source_;
    unsigned to_;
    int rows_[kPasses];
  };

  // For rows that run along M or N, one for each k. Here it is pieces past the edge that are skipped, and rows past K that get zeros.
  class TransposedLoader {
   public:
    LEAN_INLINE TransposedLoader(const LeanPitched& source, int first) : source_(source) {
      const int column = first + piece() * kPieceWidth;
      from_ = source.data + own_row() * source.pitch + size_t(unsigned(column)) * ElementBytes;
      to_ = offset(own_row(), 16 * piece());
      bytes_ = own_row() < Rows ? min(max(source.width - column, 0), kPieceWidth) * ElementBytes : 0;
    }

    template <bool Ragged>
    LEAN_INLINE void load(SwizzledTile& tile, int k_tile, bool is_wanted) const {
      const int rows_left = Ragged ? source_.height - k_tile * Rows - own_row() : Rows;
      const int bytes = Ragged || Alignment < 16 ? bytes_ : 16;  // before the last row, an aligned piece ends within the pitch
      const char* from = from_ + unsigned(k_tile) * (Rows * source_.pitch);
      LEAN_UNROLL for (int row = 0; row < Rows; row += kRowsPerPass, from += kRowsPerPass * source_.pitch)
        copy_piece<Alignment>(&tile.template at<char>(to_, row, 0), from, row < rows_left ? bytes : 0, is_wanted && bytes_ > 0);
    }

   private:
    static LEAN_INLINE int own_row() { return threadIdx.x / kPieces; }

    const LeanPitched& source_;
    const char* from_;
    unsigned to_;
    int bytes_;
  };

 private:
  static LEAN_INLINE int piece() { return threadIdx.x % kPieces; }
  static LEAN_INLINE int width_of_piece(const LeanPitched& source, int k_tile) {
    return min(max(source.width - k_tile * Width - piece() * kPieceWidth, 0), kPieceWidth);
  }

  // The row's low three bits, reversed. That spreads over all banks 16 bytes of eight rows, as ldmatrix
  // reads them, and also 32 bytes of four or 64 of two, as plain loads do.
  static LEAN_INLINE unsigned swizzle(unsigned row) { return ((row & 1) << 6 | (row & 2) << 4 | (row & 4) << 2) % kRowBytes; }

  alignas(128) char bytes_[Rows * kRowBytes];
};

// A stage of a 16-bit operand, which has Extent of M or N.
template <int Extent, class Tile, bool IsKMajor, int Alignment>
using OperandTile = SwizzledTile<IsKMajor ? Extent : Tile::kDepth, IsKMajor ? Tile::kDepth : Extent, 2, Tile::kThreads, Alignment>;

// Four squares of 8x8 elements, `across` along M or N and `k` along K from each lane's `start`. In either layout, a thread gets pairs along K.
template <bool IsKMajor, class Stage>
LEAN_INLINE uint4 read_squares(Stage& stage, unsigned start, int across, int k) {
  uint4 pairs;
  if constexpr (IsKMajor) cute::SM75_U32x4_LDSM_N::copy(stage.template at<cute::uint128_t>(start, across, 2 * k), pairs.x, pairs.y, pairs.z, pairs.w);
  else cute::SM75_U16x8_LDSM_T::copy(stage.template at<cute::uint128_t>(start, k, 2 * across), pairs.x, pairs.y, pairs.z, pairs.w);
  return pairs;
}

// A thread's share of 8 tokens by a chunk of K, in pairs. In the MMA's own order, lane t of a quad has the pairs
// at k = 2t + 8i. Any order will do if the weight has the same one, and the other gives it k = 8t + 2i.
template <class Tile, bool InMmaOrder, bool IsKMajor, int Alignment>
class Activations {
  static_assert(InMmaOrder || IsKMajor, "only ldmatrix transposes");

 public:
  using Stage = OperandTile<Tile::kCols, Tile, IsKMajor, Alignment>;

  static LEAN_INLINE auto loader(const LeanAsyncParams& params, Coord origin) {
    if constexpr (kHasGroups) return typename Stage::GroupLoader(params, origin);
    else if constexpr (IsKMajor) return typename Stage::template Loader<>(params.activations, origin.col);
    else return typename Stage::TransposedLoader(params.activations, origin.col);
  }

  LEAN_INLINE Activations(WarpOrigin warp) {
    const int lane = lane_index(), token = InMmaOrder ? lane % 8 : lane / 4, piece = InMmaOrder ? lane / 8 : lane % 4;
    start_ = IsKMajor ? Stage::offset(warp.col + token, 2 * warp.k + 16 * piece) : Stage::offset(warp.k + lane, 2 * warp.col);
  }

  LEAN_INLINE uint4 read(Stage& stage, int group, int chunk) const {
    if constexpr (InMmaOrder) return read_squares<IsKMajor>(stage, start_, 8 * group, kChunkDepth * chunk);
    else return stage.template at<uint4>(start_, 8 * group, 2 * kChunkDepth * chunk);
  }

 private:
  unsigned start_;
};

}  // namespace lean
