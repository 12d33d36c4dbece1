// Mainloops that keep FP8 accumulation accurate, by promoting partial sums to fp32 as they go.
#pragma once

#include "lean/sm90/pipeline.cuh"

namespace lean {

// Two warpgroups that share a tile issue their MMAs in turn. Left alone, they fall into lockstep and both stall at once.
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

// How partial sums are promoted if they have no scales. BlockScales::Factors is the other way.
struct Unscaled {
  LEAN_INLINE void promote(int /*index*/, float partial, float& total) const { total += partial; }
};

struct NoFactors {
  LEAN_INLINE Unscaled operator()(int /*stage*/, int /*run*/, int /*block*/) const { return {}; }
};

// WGMMA keeps only about 14 bits while it sums FP8 products, so each short run of MMAs starts from zero, and its partial
// sums are then promoted: added to the fp32 accumulators. That is done a block of rows at a time, so that only one block
// needs a second set of registers. While this warpgroup adds, the other multiplies.
// A run's factors are read under its MMAs, since its stage is released before they are used.
// Returns the stage that has yet to be released.
template <class Tile, int RunsPerStage, class Pipeline, class Multiply, class ReadFactors = NoFactors>
LEAN_INLINE int multiply_and_promote(Pipeline& pipeline, typename Pipeline::State& state, int k_tiles,
                                     typename Tile::Accumulators& acc, Multiply multiply, ReadFactors read_factors = {}) {
  constexpr int kJobs = RunsPerStage * Tile::kBlocks;
  const Turns<Tile> turns;
  float partial[Tile::kCols / 2];
  decltype(read_factors(0, 0, 0)) factors;
  int stage, k_tile = 0;
  const auto start = [&](int job) {
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(partial[i]);
    multiply(stage, k_tile, job / Tile::kBlocks, job % Tile::kBlocks, partial);
    turns.pass();
    factors = read_factors(stage, job / Tile::kBlocks, job % Tile::kBlocks);
  };
  const auto add = [&](int job) {
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(partial[i]), factors.promote(i, partial[i], acc[job % Tile::kBlocks][i]);
  };
  // It leaves the last run in flight, to hide the loop's own work. Only the adds may come between two runs.
  const auto start_stage = [&] {
    stage = state.stage;
    start(0);
    state.advance();
    LEAN_UNROLL for (int job = 1; job < kJobs; job++) {
      cute::warpgroup_wait<0>();
      add(job - 1);
      turns.take();
      start(job);
    }
  };

  Tile::each(acc, [](float& total) { total = 0; });
  pipeline.wait(state);
  if (!turns.leads()) turns.take();
  start_stage();
  _Pragma("unroll 1") while (++k_tile < k_tiles) {
    pipeline.wait(state);
    cute::warpgroup_wait<0>();
    pipeline.release(stage);
    add(kJobs - 1);
    turns.take();
    start_stage();
  }
  cute::warpgroup_wait<0>();
  add(kJobs - 1);
  if (turns.leads()) turns.take();  // the partner's last pass, which would count towards the next tile
  return stage;
}

// The same for a single block and a run in each stage, with two sets of partial sums: one is promoted while the other grows.
template <class Tile, class Pipeline, class Multiply, class ReadFactors>
LEAN_INLINE int overlap_and_promote(Pipeline& pipeline, typename Pipeline::State& state, int k_tiles,
                                    typename Tile::Accumulators& acc, Multiply multiply, ReadFactors read_factors) {
  struct Partial {
    float sums[Tile::kCols / 2];
    decltype(read_factors(0, 0, 0)) factors;
  };
  int stage;
  const auto start = [&](Partial& partial) {
    pipeline.wait(state);
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(partial.sums[i]);
    multiply(stage = state.stage, partial.sums);
    partial.factors = read_factors(stage, 0, 0);
    state.advance();
  };
  const auto add = [&](Partial& partial) {
    LEAN_UNROLL for (int i = 0; i < Tile::kCols / 2; i++) cute::warpgroup_fence_operand(partial.sums[i]), partial.factors.promote(i, partial.sums[i], acc[0][i]);
  };
  const auto follow = [&](Partial& running, Partial& next) {
    const int previous = stage;
    start(next);
    cute::warpgroup_wait<1>();
    pipeline.release(previous);
    add(running);
  };

  Tile::each(acc, [](float& total) { total = 0; });
  Partial even, odd;
  start(even);
  int k_tile = 1;
  _Pragma("unroll 1") for (; k_tile + 1 < k_tiles; k_tile += 2) {
    follow(even, odd);
    follow(odd, even);
  }
  if (k_tile < k_tiles) {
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
