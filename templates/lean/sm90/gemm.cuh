// The warp-specialised kernel: one producer thread feeds one or two consumer warpgroups.
#pragma once

#include "lean/sm90/delivery.cuh"
#include "lean/sm90/epilogue.cuh"
#include "lean/sm90/pipeline.cuh"
#include "lean/sm90/scheduler.cuh"
#include "lean/sm90/split_k.cuh"

namespace lean {

template <class Tile, class Cluster, class Mainloop, class Output, int Threads>
class Gemm {
  using Ring = Pipeline<Tile, Cluster>;
  using Cursor = typename Ring::Cursor;
  using Schedule = Scheduler<Tile, Cluster>;
  using Reduction = SplitK<Tile, Cluster>;
  using Stage = typename Mainloop::Stage;
  using InputDelivery = Delivery<Tile, Ring, Stage>;
  using Writer = typename Output::Writer;

  static constexpr bool kSplit = Cluster::kSplits > 1;
  // A whole producer warpgroup is there only to give its registers to the consumers.
  static constexpr bool kDonatesRegisters = Threads == 32 * Tile::kConsumerWarps + 128;
  // About 32 KB. TMA works in order, so much more would hold up the first real loads.
  static constexpr int kPrefetchedSteps = (32 * 1024 + Mainloop::kWeightBytesPerStep / 2) / Mainloop::kWeightBytesPerStep;
  static_assert(!(kSplit && Tile::kPingPong), "a split-K cluster has a single tile");
  static_assert(!kSplit || kDelivered < 0, "the stages become the inbox");

 public:
  struct Shared {
    union {
      Stage stages[Tile::kStages];
      cute::conditional_t<kSplit, typename Reduction::Inbox, char> inbox;
    };
    typename Writer::Staging staging;
    Ring ring;
    Reduction reduction;
  };

  static LEAN_INLINE void run(const LeanParams& params) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = warp_index();

    if (warp == 0) {
      shared.ring.init(lane_index());
      shared.reduction.init(lane_index());
      cutlass::arch::fence_barrier_init();
    } else if (warp == 1) {
      prefetch_maps(params);
    }
    if constexpr (Cluster::kSize > 1)
      sync_cluster();
    else
      __syncthreads();

    if (warp >= Tile::kConsumerWarps) {
      if constexpr (kDonatesRegisters) cutlass::arch::warpgroup_reg_dealloc<24>();
      if (warp == Tile::kConsumerWarps && cute::elect_one_sync()) produce(params, shared);
      if constexpr (kSplit) sync_cluster();
    } else {
      if constexpr (kDonatesRegisters) cutlass::arch::warpgroup_reg_alloc<240>();
      consume(params, shared, warp);
    }
  }

 private:
  // A lane for each, in the order of LeanParams.
  static LEAN_INLINE void prefetch_maps(const LeanParams& params) {
    const int out = lane_index() - 1 - kWeights, side = out - kOutputs;
    bool is_used = out < 0 || (side >= 0 && side < kWeights * LEAN_MAX_SIDES && side % LEAN_MAX_SIDES < Mainloop::kSideMaps);
    LEAN_UNROLL for (int i = 0; i < kOutputs; i++) is_used |= out == i && params.out_is_mapped[i];
    if (is_used) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&params.a_map + lane_index()));
    if (kDelivered >= 0 && params.delivered_is_mapped && lane_index() == 0)
      cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&params.delivered_map));
  }

  static LEAN_INLINE void produce(const LeanParams& params, Shared& shared) {
    const Schedule schedule{params};
    const int first = schedule.first_step(), end = schedule.end_step();
    Coord origin = schedule.origin(schedule.first());
    typename Mainloop::Loader loader(params, origin);

    // Keep DRAM busy while the previous kernel finishes. This is safe even if that kernel is still
    // writing the weight: a prefetch delivers no value, and L2 is where its writes land.
    if (params.streams_weight)
      for (int step = first; step < min(end, first + kPrefetchedSteps); step++) loader.prefetch_weight(step);
    wait_for_previous_kernel();

    Cursor cursor;
    for (int tile = schedule.first();;) {
      _Pragma("unroll 1") for (int step = first; step < end; step++, cursor.advance())
        loader.load(shared.stages[cursor.stage], step, shared.ring.acquire(cursor, params.stage_bytes));
      InputDelivery(params, shared.stages, shared.ring, cursor).load(origin);
      if ((tile += schedule.stride()) >= schedule.count()) break;
      origin = schedule.origin(tile);
      loader = {params, origin};
    }
    // Any earlier, and the next kernel's prefetch would compete with our loads instead of following them.
    let_next_kernel_start();
    shared.ring.drain(cursor);
  }

  static LEAN_INLINE void consume(const LeanParams& params, Shared& shared, int warp) {
    const Schedule schedule{params};
    const int steps = schedule.end_step() - schedule.first_step();
    const int turn = Tile::kPingPong ? warp / 4 : 0;
    Writer writer(params, shared.staging, warp);
    Cursor cursor;
    cursor.skip(turn * steps);
    wait_for_previous_kernel();

    for (int tile = schedule.first() + turn * schedule.stride(); tile < schedule.count();
         tile += (Tile::kPingPong ? 2 : 1) * schedule.stride()) {
      const Coord origin = schedule.origin(tile);
      Output output(params, {origin.row + Tile::first_row_of_warp(warp), origin.col, origin.batch});
      const typename Mainloop::Multiplier multiplier(params, origin, warp);
      typename Tile::Accumulators acc;
      LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) define_accumulators(acc[block]);

      // Taking turns also keeps a consumer from mistaking the other's lap of the ring for its own.
      if (Tile::kPingPong && tile != schedule.first()) cutlass::arch::NamedBarrier::sync(256, turn);
      const int last_stage = multiplier.issue(shared.stages, shared.ring, cursor, steps, acc);
      if constexpr (Tile::kPingPong) {
        if (tile + schedule.stride() < schedule.count()) cutlass::arch::NamedBarrier::arrive(256, turn ^ 1);
        cursor.skip(steps);
      }
      output.start();
      cute::warpgroup_wait<0>();
      Tile::each(acc, [](float& sum) { cute::warpgroup_fence_operand(sum); });  // or reads of it could move above the wait
      shared.ring.release(last_stage);
      multiplier.finish(acc);

      const InputDelivery delivery(params, shared.stages, shared.ring, cursor);
      if constexpr (kSplit) {
        sync_cluster();  // every split has finished with its stages, which now become the inbox
        if (shared.reduction.reduce(shared.inbox, warp, acc)) output.finish(acc, delivery, writer);
        break;
      } else {
        output.finish(acc, delivery, writer);
      }
    }
    writer.drain();
  }
};

}  // namespace lean
