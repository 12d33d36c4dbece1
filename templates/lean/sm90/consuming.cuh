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

// WGMMA keeps only about 14 bits while it sums FP8 products, so each stage starts afresh and is added up in fp32.
// That is done a block of rows at a time, so that only one needs a second set of registers. While this warpgroup
// adds, the other multiplies. Returns the stage that has yet to be released.
template <class Tile, class Ring, class Multiply>
LEAN_INLINE int promote_each_stage(Ring& ring, typename Ring::Cursor& cursor, int steps, typename Tile::Accumulators& acc, Multiply multiply) {
  Tile::each(acc, [](float& total) { total = 0; });
  float sums[Tile::kCols / 2];
  int previous, step = 0;
  _Pragma("unroll 1") do {
    ring.wait(cursor);
    LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) {
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]);
      multiply(step, block, sums);
      cute::warpgroup_wait<0>();
      if (block == Tile::kBlocks - 1 && step + 1 < steps) ring.release(cursor.stage);
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[block][i] += sums[i];
    }
    previous = cursor.stage;
    cursor.advance();
  } while (++step < steps);
  return previous;
}

}  // namespace lean
