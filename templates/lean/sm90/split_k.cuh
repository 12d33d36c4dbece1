// The split-K tile scheduler. It reduces through distributed shared memory: no workspace, no atomics, a fixed order.
#pragma once

#include "lean/sm90/scheduler.cuh"

namespace lean {

// A cluster takes a single tile, and each of its multicast groups a range of K.
// Warp w's rows belong to split w % kSplits. The same warp of every other split sends its partial
// sums there, so the traffic and the epilogue are spread over the cluster.
// Unless the partial sums have `OwnMemory`, they overwrite the stages, and so must wait for the slowest split.
template <class Tile, class Cluster, bool OwnMemory>
struct SplitK : DataParallel<Tile, Cluster> {
  using Base = DataParallel<Tile, Cluster>;
  static constexpr bool kIsPersistent = false, kDividesK = true;
  static constexpr int kSplits = Cluster::kSplits;
  static constexpr int kOwnedWarps = (Tile::kConsumerWarps + kSplits - 1) / kSplits;
  static constexpr int kGroups = Tile::kCols / 8;
  static_assert(!Tile::kPingPong, "a split-K cluster has a single tile");
  static_assert(kResidual < 0, "the partial sums overwrite the stages");

  using Sums = float4[kSplits - 1][Tile::kBlocks][kGroups][32];  // that one warp receives
  template <bool IsUsed>
  using SumsIf = cute::conditional_t<IsUsed, Sums[kOwnedWarps], char>;
  using Partials = SumsIf<!OwnMemory>;
  struct Reduction {
    SumsIf<OwnMemory> partials;
    ByteBarrier arrived[kOwnedWarps];

    LEAN_INLINE void init(int lane) {
      if (lane < kOwnedWarps) arrived[lane].init(1);
    }
  };

  LEAN_INLINE SplitK(const LeanParams& params) : Base(params) {
    this->k_begin = Cluster::k_begin(params.k_tiles);
    this->k_end = Cluster::k_end(params.k_tiles);
    this->k_count = Cluster::k_end(params.k_tiles) - Cluster::k_begin(params.k_tiles);
  }

  static LEAN_INLINE void producer_tail() {
    if constexpr (!OwnMemory) sync_cluster();
  }

  // Consumer warp: adds up the tile's pieces. Returns whether this warp now holds the complete accumulators, and so
  // runs the epilogue.
  LEAN_INLINE bool reduce(const WorkTile&, Reduction& own_memory, Partials& stages, int warp, typename Tile::Accumulators& acc) const {
    if constexpr (!OwnMemory) sync_cluster();
    const int owner = warp % kSplits, slot = warp / kSplits, split = Cluster::split(), lane = lane_index();
    Sums& partial = [&]() -> Sums& {
      if constexpr (OwnMemory) return own_memory.partials[slot];
      else return stages[slot];
    }();
    ByteBarrier& arrived = own_memory.arrived[slot];

    if (split != owner) {
      const int rank = Cluster::rank_of(Cluster::row(), Cluster::col(), owner), sender = split - (split > owner);
      LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
        LEAN_UNROLL for (int group = 0; group < kGroups; group++)
          send_to_peer(rank, &partial[sender][block][group][lane], &arrived, &acc[block][4 * group]);
      return false;
    }

    if (lane == 0) arrived.arrive_and_expect_tx(sizeof partial);
    arrived.wait(0);
    // Add in the order of K, whoever owns the rows, so that a row's bits do not depend on its place.
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++)
      LEAN_UNROLL for (int group = 0; group < kGroups; group++) {
        float* own = &acc[block][4 * group];
        float4 sum;
        LEAN_UNROLL for (int from = 0; from < kSplits; from++) {
          const float4 part = from == owner ? float4{own[0], own[1], own[2], own[3]} : partial[from - (from > owner)][block][group][lane];
          sum = from ? float4{sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w} : part;
        }
        own[0] = sum.x, own[1] = sum.y, own[2] = sum.z, own[3] = sum.w;
      }
    return true;
  }
};

}  // namespace lean
