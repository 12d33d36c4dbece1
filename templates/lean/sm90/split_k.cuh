// Split-K reduction through distributed shared memory: no workspace, no atomics, a fixed order.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

// Warp w's rows belong to split w % kSplits. The same warp of every other split sends its partial
// sums there, so the traffic and the epilogue are spread over the cluster.
template <class Tile, class Cluster>
struct SplitK {
  static constexpr int kSplits = Cluster::kSplits;
  static constexpr int kOwnedWarps = (Tile::kConsumerWarps + kSplits - 1) / kSplits;
  static constexpr int kGroups = Tile::kCols / 8;

  // Shares memory with the pipeline's stages, so the whole cluster must have drained them.
  struct Inbox {
    float4 partial[kOwnedWarps][kSplits > 1 ? kSplits - 1 : 1][Tile::kBlocks][kGroups][32];
  };

  ByteBarrier arrived[kOwnedWarps];

  LEAN_INLINE void init(int lane) {
    if (kSplits > 1 && lane < kOwnedWarps) arrived[lane].init(1);
  }

  // Returns whether this warp now holds the complete sums.
  LEAN_INLINE bool reduce(Inbox& inbox, int warp, typename Tile::Accumulators& acc) {
    const int owner = warp % kSplits, slot = warp / kSplits, split = Cluster::split(), lane = lane_index();
    auto& partial = inbox.partial[slot];

    if (split != owner) {
      const int rank = Cluster::rank_of(Cluster::row(), Cluster::col(), owner), sender = split - (split > owner);
      LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
        LEAN_UNROLL for (int group = 0; group < kGroups; group++)
          send_to_peer(rank, &partial[sender][block][group][lane], &arrived[slot], &acc[block][4 * group]);
      return false;
    }

    if (lane == 0) arrived[slot].arrive_and_expect_tx(sizeof partial);
    arrived[slot].wait(0);
    // Add in the order of K, whoever owns the rows, so that a row's bits do not depend on its place.
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int group = 0; group < kGroups; group++) {
        float* own = &acc[block][4 * group];
        float4 sum;
        LEAN_UNROLL for (int from = 0; from < kSplits; from++) {
          float4 part = {own[0], own[1], own[2], own[3]};
          if (from != owner) part = partial[from - (from > owner)][block][group][lane];
          sum = from ? float4{sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w} : part;
        }
        own[0] = sum.x, own[1] = sum.y, own[2] = sum.z, own[3] = sum.w;
      }
    return true;
  }
};

}  // namespace lean
