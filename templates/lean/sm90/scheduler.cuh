// Which tiles a CTA computes, and over which range of K.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// Clusters are persistent and take tiles round-robin. Tiles are numbered down each column of a band
// of `params.band` tile rows, so a wave covers a compact patch whose operands are shared in L2.
// Odd bands run backwards, starting on the columns that the last band left there.
template <class Tile, class Cluster>
struct Scheduler {
  const LeanParams& params;

  LEAN_INLINE int first() const { return cta_index(params) / Cluster::kSize; }
  LEAN_INLINE int stride() const { return (kParts > 1 ? params.ctas : gridDim.x) / Cluster::kSize; }
  LEAN_INLINE int count() const { return per_batch() * (kIsBatched ? params.batches : 1); }
  LEAN_INLINE int per_batch() const { return params.tiles_down * params.tiles_across; }

  LEAN_INLINE int first_step() const { return params.steps * Cluster::split() / Cluster::kSplits; }
  LEAN_INLINE int end_step() const { return params.steps * (Cluster::split() + 1) / Cluster::kSplits; }

  LEAN_INLINE Coord origin(unsigned tile) const {
    const int batch = kIsBatched ? tile / per_batch() : 0;
    tile -= batch * per_batch();
    const unsigned per_band = params.band * params.tiles_across;
    const unsigned band = tile / per_band, within = tile % per_band;
    const unsigned top = band * params.band, height = min(params.band, params.tiles_down - top);
    const int down = top + within % height;
    const int across = band % 2 ? params.tiles_across - 1 - within / height : within / height;
    return {min((down * Cluster::kRows + Cluster::row()) * Tile::kOutRows, params.last_row),
            min((across * Cluster::kCols + Cluster::col()) * Tile::kOutCols, params.last_col), batch};
  }
};

}  // namespace lean
