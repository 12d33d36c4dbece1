// Finds the tiles of a grouped GEMM from its offsets, which are only known on the device.
// Offsets and indices are clamped as they are read, so no value of theirs leads outside a tensor.
#pragma once

#include "lean/common.cuh"

namespace lean {

// Where a group ends, and so where the next begins. Groups past the last are empty.
LEAN_INLINE int end_of_group(const LeanRouting& routing, int group) {
  return min(max(routing.offsets[max(min(group, routing.groups - 1), 0)], 0), group < 0 ? 0 : routing.extent);
}

// The row of `a` that a row of the result is made from.
LEAN_INLINE int source_row(const LeanRouting& routing, int row) {
  if constexpr (kIsGathered) return min(max(routing.indices[row], 0), routing.a_rows - 1);
  else return row;
}

// The same, or -1 from `end` on. It reads an index either way, since the compiler would make conditional loads wait in turn.
LEAN_INLINE int source_row_before(const LeanRouting& routing, int row, int end) {
  return source_row(routing, min(row, end - 1)) | (end - 1 - row) >> 31;
}

struct GroupTile {
  int group;
  int token, end;    // the tile's first row of the result, and its group's end
  int channel_tile;  // counts tiles along N
};

// Tiles are numbered group by group, and none has rows of two groups. Within a group they run down raster groups of
// tiles of `Tokens` rows, so that those which run together share a piece of the weight in L2.
//
// A whole warp searches together, with no shared memory or barrier. Each lane counts the tiles of a run of groups once.
// A tile is then found in two steps: the lane whose run has it, and the group within that run.
template <int Tokens>
class GroupTiles {
  static constexpr unsigned kRasterGroup = Tokens < 256 ? 2048 / Tokens : 8;

 public:
  // Only after `wait_for_previous_kernel`.
  LEAN_INLINE GroupTiles(const LeanRouting& routing) : routing_(routing) {
    const int first = lane_index() * run(), last = first + run() - 1;
    int begin = end_of_group(routing, first - 1), own = 0;
    _Pragma("unroll 1") for (int group = first; group <= last; group += 4)
      LEAN_UNROLL for (int i = 0; i < 4; i++) {  // loads that are in flight together
        const int end = end_of_group(routing, min(group + i, last));
        own += tiles_between(begin, end);
        begin = end;
      }
    before_ = sum_before(own);
    count_ = min(__reduce_add_sync(~0u, own), routing.most_token_tiles) * routing.channel_tiles;
  }

  LEAN_INLINE int count() const { return count_; }

  LEAN_INLINE GroupTile operator[](unsigned index) const {
    const int token_tile = index / routing_.channel_tiles, owner = last_lane(before_ <= token_tile);
    const int group = owner * run() + min(lane_index(), run() - 1);
    const int own_begin = end_of_group(routing_, group - 1), own_end = end_of_group(routing_, group);
    const int before = __shfl_sync(~0u, before_, owner) + sum_before(lane_index() < run() ? tiles_between(own_begin, own_end) : 0);
    const int found = last_lane(before <= token_tile);
    const int begin = __shfl_sync(~0u, own_begin, found), end = __shfl_sync(~0u, own_end, found);

    const unsigned within_group = index - __shfl_sync(~0u, before, found) * routing_.channel_tiles;
    const unsigned top = within_group / routing_.channel_tiles / kRasterGroup * kRasterGroup;
    const unsigned within = within_group - top * routing_.channel_tiles, height = min(kRasterGroup, tiles_between(begin, end) - top);
    return {owner * run() + found, int(begin + (top + within % height) * Tokens), end, int(within / height)};
  }

 private:
  LEAN_INLINE int run() const { return unsigned(routing_.groups + 31) / 32; }

  static LEAN_INLINE int tiles_between(int begin, int end) { return unsigned(max(end - begin, 0) + Tokens - 1) / Tokens; }
  static LEAN_INLINE int last_lane(bool holds) { return 31 - __clz(__ballot_sync(~0u, holds)); }

  static LEAN_INLINE int sum_before(int own) {
    int sum = own;
    LEAN_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    return sum - own;
  }

  const LeanRouting& routing_;
  int before_, count_;  // tiles along M in the earlier lanes' runs, and all tiles
};

// For a kernel with one tile for each CTA, and the weight on the left. Returns false if there are too few tiles for this one.
template <int Channels, int Tokens>
LEAN_INLINE bool find_tile(const LeanRouting& routing, int index, Coord& origin) {
  const GroupTiles<Tokens> tiles(routing);
  if (index >= tiles.count()) return false;
  const GroupTile tile = tiles[index];
  origin = {tile.channel_tile * Channels, tile.token, tile.group, tile.token, tile.end};
  return true;
}

}  // namespace lean
