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

// Two warpgroups that share a tile issue their runs in turn. Left alone, they fall into step and both stop at once.
template <class Tile>
struct Turns {
  static constexpr bool kHasPartner = Tile::kWarpsPerTile == 8;
  const int own = warp_index() / 4;

  LEAN_INLINE bool leads() const { return own == 0; }
  LEAN_INLINE void take() const {
    if constexpr (kHasPartner) cutlass::arch::NamedBarrier::sync(256, own);
  }
  LEAN_INLINE void pass() const {
    if constexpr (kHasPartner) cutlass::arch::NamedBarrier::arrive(256, own ^ 1);
  }
};

// WGMMA keeps only about 14 bits while it sums FP8 products, so each run of them starts afresh and is added up in fp32.
// That is done a block of rows at a time, so that only one needs a second set of registers. While this warpgroup
// adds, the other multiplies. Returns the stage that has yet to be released.
template <class Tile, int RunsPerStage, class Ring, class Multiply>
LEAN_INLINE int multiply_and_promote(Ring& ring, typename Ring::Cursor& cursor, int steps, typename Tile::Accumulators& acc, Multiply multiply) {
  constexpr int kJobs = RunsPerStage * Tile::kBlocks;
  const Turns<Tile> turns;
  float sums[Tile::kCols / 2];
  int stage, step = 0;
  const auto start = [&](int job) {
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]);
    multiply(stage, step, job / Tile::kBlocks, job % Tile::kBlocks, sums);
    turns.pass();
  };
  const auto add = [&](int job) {
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(sums[i]), acc[job % Tile::kBlocks][i] += sums[i];
  };
  // It leaves the last run in flight, to hide the loop's own work. Only the adds may come between two runs.
  const auto start_stage = [&] {
    stage = cursor.stage;
    start(0);
    cursor.advance();
    LEAN_UNROLL for (int job = 1; job < kJobs; job++) {
      cute::warpgroup_wait<0>();
      add(job - 1);
      turns.take();
      start(job);
    }
  };

  Tile::each(acc, [](float& total) { total = 0; });
  ring.wait(cursor);
  if (!turns.leads()) turns.take();
  start_stage();
  _Pragma("unroll 1") while (++step < steps) {
    ring.wait(cursor);
    cute::warpgroup_wait<0>();
    ring.release(stage);
    add(kJobs - 1);
    turns.take();
    start_stage();
  }
  cute::warpgroup_wait<0>();
  add(kJobs - 1);
  if (turns.leads()) turns.take();  // the partner's last pass, which would count towards the next tile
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
