// The tile schedulers of grouped GEMMs. They read the offsets on the device, so a whole warp must call each member.
#pragma once

#include "lean/groups.cuh"
#include "lean/sm90/scheduler.cuh"

namespace lean {

// Groups of rows. A tile starts at any row, and may reach into the next group, whose rows it computes but never stores.
template <class Tile, class Cluster>
struct Grouped : DataParallel<Tile, Cluster> {
  using Base = DataParallel<Tile, Cluster>;
  static constexpr int kCtasAlongM = Tile::kSwapped ? Cluster::kCols : Cluster::kRows, kCtasAlongN = Cluster::kMulticastSize / kCtasAlongM;

  GroupTiles<Tile::kTokens * kCtasAlongM> tiles;
  int clusters;  // that have work

  // The tiles are spread evenly over the waves that they need anyway, since a thin last wave would leave DRAM idle.
  LEAN_INLINE Grouped(const LeanParams& params) : Base(params), tiles(params.routing) {
    const unsigned launched = Base::stride(), waves = max((count() + launched - 1) / launched, 1u);
    clusters = (count() + waves - 1) / waves;
  }

  LEAN_INLINE int first() const { return Base::first() < clusters ? Base::first() : count(); }
  LEAN_INLINE int stride() const { return clusters; }
  LEAN_INLINE int count() const { return tiles.count(); }

  LEAN_INLINE WorkTile work(unsigned index) const {
    const GroupTile tile = tiles[index];
    const int token = tile.token + (Tile::kSwapped ? Cluster::col() : Cluster::row()) * Tile::kTokens;
    const int channel = min((tile.channel_tile * kCtasAlongN + (Tile::kSwapped ? Cluster::row() : Cluster::col())) * Tile::kChannels,
                            Tile::kSwapped ? this->params.last_row : this->params.last_col);
    return {Tile::kSwapped ? channel : token, Tile::kSwapped ? token : channel, tile.group, this->k_begin, this->k_end, 0, tile.end};
  }
};

// Groups along K, each with a whole result. Their tiles along K count back from the group's end, so the first one is
// the partial one; see OperandTile::Source. An empty group has one tile, which is all zeros.
template <class Tile, class Cluster>
struct GroupedAlongK : Batched<DataParallel<Tile, Cluster>> {
  using Single = DataParallel<Tile, Cluster>;
  using Batched<Single>::Batched;

  LEAN_INLINE WorkTile work(unsigned index) const {
    WorkTile tile = Batched<Single>::work(index);
    tile.begin = end_of_group(this->params.routing, tile.group - 1);
    tile.end = max(tile.begin, end_of_group(this->params.routing, tile.group));
    tile.k_begin = -k_tiles(index), tile.k_end = 0;
    return tile;
  }

  LEAN_INLINE int k_tiles(unsigned index) const {
    const int group = index / Single::count();
    const int depth = end_of_group(this->params.routing, group) - end_of_group(this->params.routing, group - 1);
    return __shfl_sync(~0u, unsigned(max(depth, 1) + Tile::kDepth - 1) / Tile::kDepth, 0);
  }
};

}  // namespace lean
