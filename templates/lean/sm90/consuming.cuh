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

// WGMMA keeps only about 14 bits while it sums FP8 products, so each run of them starts afresh and is added up in fp32.
// That is done a block of rows at a time, so that only one needs a second set of registers. While this warpgroup
// adds, the other multiplies. Returns the stage that has yet to be released.
template <class Tile, int RunsPerStage, class Ring, class Multiply>
LEAN_INLINE int multiply_and_promote(const LeanParams& params, Ring& ring, typename Ring::Cursor& cursor, int steps,
                                     typename Tile::Accumulators& acc, Multiply multiply) {
  constexpr int kJobs = RunsPerStage * Tile::kBlocks;
  Tile::each(acc, [](float& total) { total = 0; });
  float sums[Tile::kCols / 2];
  int stage, step = 0;
  ring.wait(cursor);
  _Pragma("unroll 1") do {
    const bool has_next = step + 1 < steps;
    stage = cursor.stage;
    cursor.advance();
    LEAN_UNROLL for (int job = 0; job < kJobs; job++) {
      const int run = job / Tile::kBlocks, block = job % Tile::kBlocks;
      const bool hands_over = job == kJobs - 1 && has_next;
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]);
      multiply(stage, step, run, block, sums);
      if (hands_over && !params.is_memory_bound) ring.wait(cursor);  // under our own MMAs, rather than between them
      cute::warpgroup_wait<0>();
      if (hands_over) ring.release(stage);
      LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[block][i] += sums[i];
    }
    if (has_next && params.is_memory_bound) ring.wait(cursor);
  } while (++step < steps);
  return stage;
}

// The same for a single block and a run in each stage, with two sets of sums: one is added up while the other grows.
template <class Tile, class Ring, class Multiply>
LEAN_INLINE int overlap_and_promote(Ring& ring, typename Ring::Cursor& cursor, int steps, typename Tile::Accumulators& acc, Multiply multiply) {
  using Sums = float[Tile::kCols / 2];
  int stage;
  const auto start = [&](Sums& sums) {
    ring.wait(cursor);
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]);
    multiply(stage = cursor.stage, sums);
    cursor.advance();
  };
  const auto add = [&](Sums& sums) {
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[0][i] += sums[i];
  };
  const auto follow = [&](Sums& running, Sums& next) {
    const int previous = stage;
    start(next);
    cute::warpgroup_wait<1>();
    ring.release(previous);
    add(running);
  };

  Tile::each(acc, [](float& total) { total = 0; });
  Sums even, odd;
  start(even);
  int step = 1;
  _Pragma("unroll 1") for (; step + 1 < steps; step += 2) {
    follow(even, odd);
    follow(odd, even);
  }
  if (step < steps) {
    follow(even, odd);
    cute::warpgroup_wait<0>();
    add(odd);
  } else {
    cute::warpgroup_wait<0>();
    add(even);
  }
  return stage;
}

}  // namespace lean
