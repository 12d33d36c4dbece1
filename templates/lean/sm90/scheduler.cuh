// Which tiles a CTA computes, and over which range of K.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// Clusters are persistent and take tiles round-robin. Tiles are numbered down each column of a raster group
// of `params.raster_group` tile rows, so a wave covers a compact patch whose operands are shared in L2.
// Odd groups run backwards, starting on the columns that the last group left there.
template <class Tile, class Cluster>
struct Scheduler {
  const LeanParams& params;

  LEAN_INLINE int first() const { return cta_index(params) / Cluster::kSize; }
  LEAN_INLINE int stride() const { return (kParts > 1 ? params.ctas : gridDim.x) / Cluster::kSize; }
  LEAN_INLINE int count() const { return per_batch() * (kIsBatched ? params.batches : 1); }
  LEAN_INLINE int per_batch() const { return params.tiles_down * params.tiles_across; }

  LEAN_INLINE int first_step() const { return params.k_tiles * Cluster::split() / Cluster::kSplits; }
  LEAN_INLINE int end_step() const { return params.k_tiles * (Cluster::split() + 1) / Cluster::kSplits; }

  LEAN_INLINE Coord origin(unsigned tile) const {
    const int batch = kIsBatched ? tile / per_batch() : 0;
    tile -= batch * per_batch();
    const unsigned tiles_per_group = params.raster_group * params.tiles_across;
    const unsigned group = tile / tiles_per_group, within = tile % tiles_per_group;
    const unsigned top = group * params.raster_group, height = min(params.raster_group, params.tiles_down - top);
    const int down = top + within % height;
    const int across = group % 2 ? params.tiles_across - 1 - within / height : within / height;
    return {min((down * Cluster::kRows + Cluster::row()) * Tile::kOutRows, params.last_row),
            min((across * Cluster::kCols + Cluster::col()) * Tile::kOutCols, params.last_col), batch};
  }
};

}  // namespace lean
