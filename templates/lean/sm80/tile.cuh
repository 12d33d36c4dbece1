// How the cp.async kernel divides the output among CTAs, and a tile among warps.
#pragma once

#include "lean/common.cuh"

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

  using Accumulators = float[kBlocks][kGroups][4];

  // Tiles are numbered down each column of a band, so those that run together share operands in L2.
  static LEAN_INLINE Coord origin_of_cta(const LeanAsyncParams& params) {
    const unsigned per_band = params.band * params.tiles_across;
    const unsigned top = blockIdx.x / per_band * params.band, within = blockIdx.x % per_band;
    const unsigned height = min(params.band, params.tiles_down - top);
    return {int((top + within % height) * Rows), int(within / height * Cols)};
  }

  // Within the tile.
  static LEAN_INLINE WarpOrigin origin_of_warp() {
    const unsigned warp = threadIdx.x / 32;
    return {int(warp % WarpsDown * kWarpRows), int(warp / WarpsDown % WarpsAcross * kWarpCols),
            int(warp / (WarpsDown * WarpsAcross) % Splits * kWarpDepth)};
  }
};

}  // namespace lean
