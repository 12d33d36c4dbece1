// How a consumer walks the ring when WGMMA reads both operands from it.
#pragma once

#include "lean/sm90/pipeline.cuh"

namespace lean {

// For a loop that keeps one stage's MMAs in flight behind the next. Returns whether it still holds the previous stage.
template <class Ring>
LEAN_INLINE bool wait_for_stage(const LeanParams& params, Ring& ring, typename Ring::Cursor cursor, int previous, int step) {
  bool holding = step > 0;
  if (params.is_memory_bound && holding) {
    // The next stage is likely still in flight, so let the producer refill the last one meanwhile.
    // Testing its barrier instead could split the warpgroup, which WGMMA's waits do not allow.
    cute::warpgroup_wait<0>();
    ring.release(previous);
    holding = false;
  }
  ring.wait(cursor);
  return holding;
}

// Makes two cooperating warpgroups issue their MMAs in turn. Left alone, they would share the tensor cores evenly,
// finish together, and leave them idle together.
template <class Tile>
class Turns {
  static constexpr bool kAreTaken = Tile::kWarpsPerTile == 8;
  using Barrier = cutlass::arch::NamedBarrier;

 public:
  LEAN_INLINE Turns(int warp) : own_(warp / 4) {}

  // Once for each kernel. The last turn that is passed is never taken.
  LEAN_INLINE void start() const {
    if (own_ == 1) pass();
  }
  LEAN_INLINE void take() const {
    if constexpr (kAreTaken) Barrier::sync(256, own_);
  }
  LEAN_INLINE void pass() const {
    if constexpr (kAreTaken) Barrier::arrive(256, own_ ^ 1);
  }

 private:
  int own_;
};

// WGMMA keeps only about 14 bits while it sums FP8 products, so each run of them starts afresh and is added up in fp32.
// That is done a block of rows at a time, so that only one needs a second set of registers. While this warpgroup
// adds, the other multiplies. Returns the stage that has yet to be released.
template <class Tile, int RunsPerStage, class Ring, class Multiply>
LEAN_INLINE int multiply_and_promote(Ring& ring, typename Ring::Cursor& cursor, int steps, int warp, typename Tile::Accumulators& acc,
                                     Multiply multiply) {
  Tile::each(acc, [](float& total) { total = 0; });
  const Turns<Tile> turns(warp);
  float sums[Tile::kCols / 2];
  int previous, step = 0;
  _Pragma("unroll 1") do {
    ring.wait(cursor);
    LEAN_UNROLL for (int job = 0; job < RunsPerStage * Tile::kBlocks; job++) {
      const int run = job / Tile::kBlocks, block = job % Tile::kBlocks;
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]);
      turns.take();
      multiply(step, run, block, sums);
      turns.pass();
      cute::warpgroup_wait<0>();
      if (job == RunsPerStage * Tile::kBlocks - 1 && step + 1 < steps) ring.release(cursor.stage);
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[block][i] += sums[i];
    }
    previous = cursor.stage;
    cursor.advance();
  } while (++step < steps);
  return previous;
}

}  // namespace lean
