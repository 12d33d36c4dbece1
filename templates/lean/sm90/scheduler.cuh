// Tile schedulers: which tiles a CTA computes, and over which range of K. Gemm takes one as a template parameter.
//
// A CTA's work is numbered first(), first() + stride() and so on, below count(). The producer and the consumers each
// make their own scheduler, and must see the same work. Another scheduler derives from DataParallel, and replaces
// the members that differ. One that sets kDividesK also supplies `reduce`, as in split_k.cuh.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

struct WorkTile {
  int m, n;            // the tile's first row and column, in the MMA's frame
  int group;           // which problem of a batch, or which group
  int k_begin, k_end;  // in tiles along K; never empty
  int begin, end;      // of its group, if offsets give that

  LEAN_INLINE Coord origin() const { return {m, n, group, begin, end}; }
};

// Clusters are persistent, and take whole tiles round-robin. Tiles are numbered down each column of a raster group
// of `params.raster_group` tile rows, so a wave covers a compact patch whose operands are shared in L2.
// Odd raster groups run backwards, starting on the columns that the last one left there.
template <class Tile, class Cluster>
struct DataParallel {
  static constexpr bool kIsPersistent = true, kDividesK = false;

  // Shared memory for `reduce`: some of its own, and some that takes the place of the pipeline's stages.
  struct Reduction {
    LEAN_INLINE void init(int /*lane*/) {}
  };
  struct Partials {};

  const LeanParams& params;
  int k_begin, k_end, k_count;  // the range of K and its length, which are the same for all of this CTA's tiles

  LEAN_INLINE DataParallel(const LeanParams& params) : params(params), k_begin(0), k_end(params.k_tiles), k_count(k_end) {}

  LEAN_INLINE int first() const { return cta_index(params) / Cluster::kSize; }
  LEAN_INLINE int stride() const { return (kParts > 1 ? params.ctas : gridDim.x) / Cluster::kSize; }
  LEAN_INLINE int count() const { return params.tiles_down * params.tiles_across; }

  LEAN_INLINE WorkTile work(unsigned index) const {
    const unsigned tiles_per_group = params.raster_group * params.tiles_across;
    const unsigned group = index / tiles_per_group, within = index % tiles_per_group;
    const unsigned top = group * params.raster_group, height = min(params.raster_group, params.tiles_down - top);
    const int down = top + within % height;
    const int across = group % 2 ? params.tiles_across - 1 - within / height : within / height;
    return {min((down * Cluster::kRows + Cluster::row()) * Tile::kOutRows, params.last_row),
            min((across * Cluster::kCols + Cluster::col()) * Tile::kOutCols, params.last_col), 0, k_begin, k_end};
  }

  // The length of work(index)'s range of K, which a ping-pong consumer skips in the pipeline. `index` may be past the end.
  LEAN_INLINE int k_tiles(int /*index*/) const { return k_count; }

  // Every producer warp calls this once the loads are issued, to join any barrier that `reduce` needs all threads for.
  static LEAN_INLINE void producer_tail() {}
};

// Repeats another scheduler's work for each problem of a batch.
template <class Scheduler>
struct Batched : Scheduler {
  using Scheduler::Scheduler;

  LEAN_INLINE int count() const { return Scheduler::count() * this->params.batches; }

  LEAN_INLINE WorkTile work(unsigned index) const {
    const int batch = index / Scheduler::count();
    WorkTile tile = Scheduler::work(index - batch * Scheduler::count());
    tile.group = batch;
    return tile;
  }

  LEAN_INLINE int k_tiles(int index) const { return Scheduler::k_tiles(index % Scheduler::count()); }
};

}  // namespace lean
