// The stream-K tile scheduler, which gives every cluster an equal share of the mainloop's iterations (k-tiles).
// Partial sums pass through a workspace, and are added in a fixed order, so a launch is repeatable bit for bit.
#pragma once

#include "lean/sm90/scheduler.cuh"

namespace lean {

// The k-tiles of the first `stream_k.tiles` tiles are numbered in a row, and each cluster takes a range of them.
// Later tiles make whole waves, and are data-parallel.
//
// A cluster goes through its range backwards. So it stores its one unfinished piece before it waits for any other, and
// waits only for clusters that were launched before it. That cannot deadlock, even if they do not all fit on the GPU.
// Pieces that begin a tile also run at the same time, as do those that end one, and share their operands in L2.
template <class Tile, class Cluster>
struct StreamK : DataParallel<Tile, Cluster> {
  using Base = DataParallel<Tile, Cluster>;
  static constexpr bool kDividesK = true;
  static constexpr int kGroups = Tile::kCols / 8;
  static_assert(kResidual < 0, "only the last piece of a tile has an epilogue");

  using Partial = float4[Tile::kBlocks][kGroups][32];  // of one warp
  using Accumulators = typename Tile::Accumulators;

  int last_tile, pieces, works;

  LEAN_INLINE StreamK(const LeanParams& params) : Base(params) {
    const unsigned begin = start_of(Base::first()), end = start_of(Base::first() + 1);
    last_tile = (end - 1) / params.k_tiles;
    pieces = end > begin ? last_tile + 1 - begin / params.k_tiles : 0;
    works = pieces + unsigned(Base::count() - params.stream_k.tiles) / Base::stride();
  }

  LEAN_INLINE int first() const { return 0; }
  LEAN_INLINE int stride() const { return 1; }
  LEAN_INLINE int count() const { return works; }

  LEAN_INLINE WorkTile work(int index) const {
    const int whole = this->params.stream_k.tiles + (index - pieces) * Base::stride() + Base::first();
    WorkTile tile = Base::work(index < pieces ? last_tile - index : whole);
    tile.k_begin = k_begin_of(index), tile.k_end = k_end_of(index);
    return tile;
  }

  LEAN_INLINE int k_tiles(int index) const { return k_end_of(index) - k_begin_of(index); }

  // Consumer warp. Returns whether it now holds the complete accumulators, and so runs the epilogue.
  LEAN_INLINE bool reduce(const WorkTile& work, typename Base::Reduction&, typename Base::Partials&, int warp, Accumulators& acc) const {
    if (work.k_end < this->params.k_tiles) {
      send(warp % Tile::kWarpsPerTile, acc);
      return false;
    }
    const int tile_start = start_of(Base::first()) - work.k_begin;
    _Pragma("unroll 1") for (int cluster = Base::first(); start_of(cluster) > tile_start; cluster--)
      add_from((cluster - 1) * Cluster::kSize + Cluster::rank(), warp % Tile::kWarpsPerTile, acc);
    return true;
  }

 private:
  LEAN_INLINE int start_of(int cluster) const { return cluster * this->params.stream_k.share + min(cluster, this->params.stream_k.longer); }

  LEAN_INLINE int k_begin_of(int index) const {
    return index + 1 == pieces ? start_of(Base::first()) - (last_tile - index) * this->params.k_tiles : 0;
  }
  LEAN_INLINE int k_end_of(int index) const {
    return index == 0 && pieces ? start_of(Base::first() + 1) - last_tile * this->params.k_tiles : this->params.k_tiles;
  }

  LEAN_INLINE Partial& partial_of(int cta, int warp) const {
    return reinterpret_cast<Partial*>(this->params.stream_k.partials)[cta * Tile::kWarpsPerTile + warp];
  }
  LEAN_INLINE unsigned long long* flag_of(int cta, int warp) const { return this->params.stream_k.flags + cta * LEAN_MAX_CONSUMER_WARPS + warp; }

  LEAN_INLINE void send(int warp, const Accumulators& acc) const {
    Partial& partial = partial_of(blockIdx.x, warp);
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int group = 0; group < kGroups; group++) {
        const float* own = &acc[block][4 * group];
        __stcg(&partial[block][group][lane_index()], float4{own[0], own[1], own[2], own[3]});
      }
    __syncwarp();
    if (lane_index() == 0) asm volatile("st.release.gpu.global.u64 [%0], %1;" :: "l"(flag_of(blockIdx.x, warp)), "l"(this->params.stream_k.ready) : "memory");
  }

  // The workspace is never cleared, which would cost a launch. `ready` is new for each launch, and the flag is
  // lowered again here for the next replay of a CUDA graph.
  LEAN_INLINE void add_from(int cta, int warp, Accumulators& acc) const {
    unsigned long long *flag = flag_of(cta, warp), seen;
    do asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    while (!__all_sync(~0u, seen == this->params.stream_k.ready));
    if (lane_index() == 0) *flag = 0;

    const Partial& partial = partial_of(cta, warp);
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int group = 0; group < kGroups; group++) {
        const float4 part = __ldcg(&partial[block][group][lane_index()]);
        float* own = &acc[block][4 * group];
        own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
      }
  }
};

}  // namespace lean
