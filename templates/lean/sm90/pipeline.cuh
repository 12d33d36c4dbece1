// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "lean/sm90/shapes.cuh"

namespace lean {

template <class Tile, class Cluster>
struct Pipeline {
  struct Cursor {
    int stage = 0, phase = 0;

    LEAN_INLINE void advance() {
      if (++stage == Tile::kStages) stage = 0, phase ^= 1;
    }
    LEAN_INLINE void skip(int steps) {
      phase ^= (stage + steps) / Tile::kStages % 2;
      stage = (stage + steps) % Tile::kStages;
    }
  };

  ByteBarrier full[Tile::kStages];
  ArrivalBarrier empty[Tile::kStages];

  LEAN_INLINE void init(int lane) {
    static_assert(Tile::kStages <= 32);
    if (lane >= Tile::kStages) return;
    full[lane].init(1);
    // A multicast overwrites the stage in the whole team, so the whole team must have left it.
    empty[lane].init(Tile::kWarpsPerTile * Cluster::kTeamSize);
  }

  // Producer: waits for a free stage, and returns the barrier on which its bytes must land.
  LEAN_INLINE uint64_t* acquire(Cursor at, int bytes) {
    empty[at.stage].wait(at.phase ^ 1);
    full[at.stage].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&full[at.stage]);
  }

  // Producer: waits until the team has left every stage, so that no peer signals a CTA that has exited.
  LEAN_INLINE void drain(Cursor at) {
    if constexpr (Cluster::kTeamSize > 1)
      _Pragma("unroll 1") for (int i = 0; i < Tile::kStages; i++, at.advance()) empty[at.stage].wait(at.phase ^ 1);
  }

  LEAN_INLINE void wait(Cursor at) { full[at.stage].wait(at.phase); }

  // Consumer warp: lane i tells CTA i of the team.
  LEAN_INLINE void release(int stage) {
    const int lane = lane_index();
    if constexpr (Cluster::kTeamSize > 1)
      empty[stage].arrive(Cluster::rank_of(0, 0, Cluster::split()) + lane, lane < Cluster::kTeamSize);
    else if (lane == 0)
      empty[stage].arrive();
  }
};

}  // namespace lean
