// The pipeline of shared-memory stages between the producer and the consumers.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

template <class Tile, class Cluster>
struct Pipeline {
  struct State {
    int stage = 0, phase = 0;

    LEAN_INLINE void advance() {
      if (++stage == Tile::kStages) stage = 0, phase ^= 1;
    }
    LEAN_INLINE void skip(int k_tiles) {
      phase ^= (stage + k_tiles) / Tile::kStages % 2;
      stage = (stage + k_tiles) % Tile::kStages;
    }
  };

  ByteBarrier full[Tile::kStages];
  ArrivalBarrier empty[Tile::kStages];

  // Each of the `copiers` also arrives on a full stage; see copies.cuh.
  LEAN_INLINE void init(int lane, int copiers) {
    static_assert(Tile::kStages <= 32);
    if (lane >= Tile::kStages) return;
    full[lane].init(1 + copiers);
    // A multicast overwrites the stage in every CTA of the multicast group, so all must have released it.
    empty[lane].init(Tile::kWarpsPerTile * Cluster::kMulticastSize);
  }

  // Producer: waits for a free stage, and returns the barrier on which its bytes must land.
  LEAN_INLINE uint64_t* acquire(State at, int bytes) {
    uint64_t* barrier = wait_until_free(at);
    expect(at, bytes);
    return barrier;
  }

  // The same in two steps, for several threads, of which one expects TMA's bytes.
  LEAN_INLINE uint64_t* wait_until_free(State at) {
    empty[at.stage].wait(at.phase ^ 1);
    return reinterpret_cast<uint64_t*>(&full[at.stage]);
  }
  LEAN_INLINE void expect(State at, int bytes) { full[at.stage].arrive_and_expect_tx(bytes); }

  // Producer: waits until the multicast group has released every stage, so that no peer signals a CTA that has exited.
  LEAN_INLINE void drain(State at) {
    if constexpr (Cluster::kMulticastSize > 1)
      _Pragma("unroll 1") for (int i = 0; i < Tile::kStages; i++, at.advance()) empty[at.stage].wait(at.phase ^ 1);
  }

  LEAN_INLINE void wait(State at) { full[at.stage].wait(at.phase); }

  // Consumer warp: lane i tells CTA i of the multicast group.
  LEAN_INLINE void release(int stage) {
    const int lane = lane_index();
    if constexpr (Cluster::kMulticastSize > 1)
      empty[stage].arrive(Cluster::rank_of(0, 0, Cluster::split()) + lane, lane < Cluster::kMulticastSize);
    else if (lane == 0)
      empty[stage].arrive();
  }
};

// For a loop that keeps one stage's MMAs in flight behind the next. Returns whether it still holds the previous stage.
template <class Pipeline>
LEAN_INLINE bool wait_for_stage(const LeanParams& params, Pipeline& pipeline, typename Pipeline::State state, int previous, int k_tile) {
  bool holding = k_tile > 0;
  if (params.is_memory_bound && holding) {
    // The next stage is likely still in flight, so let the producer refill the last one meanwhile.
    // Testing its barrier instead could split the warpgroup, which WGMMA's waits do not allow.
    cute::warpgroup_wait<0>();
    pipeline.release(previous);
    holding = false;
  }
  pipeline.wait(state);
  return holding;
}

}  // namespace lean
