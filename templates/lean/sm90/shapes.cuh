// How the output is divided among clusters, CTAs, warpgroups and threads.
#pragma once

#include "lean/sm90/atoms.cuh"

namespace lean {

// Cooperative consumers divide the rows of each tile. Ping-pong consumers take whole tiles in turn,
// so that one's epilogue runs under the other's MMAs.
template <int Rows, int Cols, int Depth, int Stages, int StoreBuffers, int Consumers, bool PingPong, bool Swapped>
struct TileShape {
  static constexpr int kRows = Rows, kCols = Cols, kDepth = Depth, kStages = Stages, kStoreBuffers = StoreBuffers;
  static constexpr bool kPingPong = PingPong, kSwapped = Swapped;
  static constexpr int kConsumerWarps = 4 * Consumers;
  static constexpr int kWarpsPerTile = PingPong ? 4 : kConsumerWarps;
  // One WGMMA covers a block of 64 rows, 16 for each warp.
  static constexpr int kBlocks = Rows / (16 * kWarpsPerTile);

  // Half of a gated tile comes from each weight, such that a thread holds both accumulators of an output: half a tile
  // apart when the weights are on the right. On the left they are a block apart, or eight rows if there is only one block.
  static constexpr int kRowsPerOutput = Swapped ? kWeights : 1, kColsPerOutput = Swapped ? 1 : kWeights;
  static constexpr int kOutRows = Rows / kRowsPerOutput, kOutCols = Cols / kColsPerOutput;
  static constexpr bool kInterleavesWeights = kRowsPerOutput > 1 && kBlocks == 1, kHasBlockPerWeight = kRowsPerOutput > 1 && kBlocks > 1;
  static_assert(kRowsPerOutput == 1 || kBlocks <= 2);
  static constexpr int kOutBlocks = kHasBlockPerWeight ? 1 : kBlocks, kRowsBetweenBlocks = kHasBlockPerWeight ? kOutRows : 64;
  static constexpr int kTokens = Swapped ? kOutCols : kOutRows, kChannels = Swapped ? kOutRows : kOutCols;  // along M and N

  // The epilogue works on one subtile of a warp's outputs at a time.
  static constexpr int kSubtileRows = kInterleavesWeights ? 8 : 16, kSubtileCols = kOutCols < 64 ? kOutCols : 64;
  static constexpr int kSubtilesAcross = (kOutCols + kSubtileCols - 1) / kSubtileCols, kSubtiles = kOutBlocks * kSubtilesAcross;
  static constexpr int row_of_subtile(int subtile) { return subtile / kSubtilesAcross * 64; }
  static constexpr int col_of_subtile(int subtile) { return subtile % kSubtilesAcross * kSubtileCols; }
  static constexpr int cols_in_subtile(int subtile) { return subtile % kSubtilesAcross + 1 < kSubtilesAcross ? kSubtileCols : kOutCols - col_of_subtile(subtile); }

  // For each group of eight columns a thread holds four values: columns 2 * (lane % 4) and the next,
  // in row lane / 4 of its warp's sixteen, then the same columns eight rows down.
  using Accumulators = float[kBlocks][Cols / 2];

  template <class Visit>
  static LEAN_INLINE void each(Accumulators& acc, Visit visit) {
    LEAN_UNROLL for (int block = 0; block < kBlocks; block++)
      LEAN_UNROLL for (int i = 0; i < Cols / 2; i++) visit(acc[block][i]);
  }

  static LEAN_INLINE int first_row_of_warpgroup(int warp) { return warp % kWarpsPerTile / 4 * kOutBlocks * 64; }
  static LEAN_INLINE int first_row_of_warp(int warp) { return (first_row_of_warpgroup(warp) + warp % 4 * 16) / (16 / kSubtileRows); }
};

// A cluster has one multicast group for each split of K. A multicast group is a Rows x Cols grid of CTAs
// that share operand tiles.
template <int Rows, int Cols, int Splits>
struct ClusterShape {
  static constexpr int kRows = Rows, kCols = Cols, kSplits = Splits;
  static constexpr int kMulticastSize = Rows * Cols, kSize = kMulticastSize * Splits;

  static LEAN_INLINE int rank() { return kSize > 1 ? cute::block_rank_in_cluster() : 0; }
  static LEAN_INLINE int row() { return rank() % Rows; }
  static LEAN_INLINE int col() { return rank() / Rows % Cols; }
  static LEAN_INLINE int split() { return Splits > 1 ? rank() / kMulticastSize : 0; }
  static LEAN_INLINE int rank_of(int row, int col, int split) { return row + Rows * col + kMulticastSize * split; }

  // This CTA's split of K, in tiles.
  static LEAN_INLINE int k_begin(int k_tiles) { return k_tiles * split() / Splits; }
  static LEAN_INLINE int k_end(int k_tiles) { return k_tiles * (split() + 1) / Splits; }

  static LEAN_INLINE uint16_t same_row_mask() {
    uint16_t mask = 0;
    LEAN_UNROLL for (int c = 0; c < Cols; c++) mask |= 1 << rank_of(row(), c, split());
    return mask;
  }
  static LEAN_INLINE uint16_t same_col_mask() { return ((1 << Rows) - 1) << rank_of(0, col(), split()); }
};

}  // namespace lean
