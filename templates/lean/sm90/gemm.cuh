// The warp-specialised kernel: one producer thread, or a few warps, feed one or two consumer warpgroups.
// The Scheduler says which tiles to compute, the Mainloop multiplies them, and the Output is their epilogue.
#pragma once

#include "lean/sm90/copies.cuh"
#include "lean/sm90/epilogue.cuh"
#include "lean/sm90/pipeline.cuh"
#include "lean/sm90/scheduler.cuh"

namespace lean {

template <class Tile, class Cluster, class Scheduler, class Mainloop, class Output, int Threads, int ProducerRegisters>
class Gemm {
  using MainloopPipeline = Pipeline<Tile, Cluster>;
  using State = typename MainloopPipeline::State;
  using Stage = typename Mainloop::Stage;
  using Residual = ResidualLoader<Tile, MainloopPipeline, Stage>;
  using Writer = typename Output::Writer;

  // A whole producer warpgroup gives most of its registers to two consumers.
  static constexpr bool kDonatesRegisters = Threads == 384;
  static constexpr int kConsumerRegisters = (504 - ProducerRegisters) / 2;
  static constexpr int kProducerWarps = Threads / 32 - Tile::kConsumerWarps;
  // A warp needs longer to copy a stage's scales than the MMAs do to use them. So if that is all there is to copy,
  // the first warp only issues TMA, and the others divide the stages among them.
  static constexpr bool kDividesStages = kIsBlockScaled && !kCopiesTokens && kProducerWarps > 1;
  static constexpr int kCopiers = kDividesStages ? 32 : kCopiesTokens || kIsBlockScaled ? 32 * kProducerWarps : 0;  // of one stage
  // About 32 KB. TMA works in order, so much more would hold up the first real loads.
  static constexpr int kPrefetchedKTiles = (32 * 1024 + Mainloop::kWeightBytesPerStage / 2) / Mainloop::kWeightBytesPerStage;

 public:
  struct Shared {
    union {
      Stage stages[Tile::kStages];
      typename Scheduler::Partials partials;
    };
    typename Writer::Staging staging;
    MainloopPipeline pipeline;
    typename Scheduler::Reduction reduction;
    ArrivalBarrier previous_kernel_ended;
  };

  static LEAN_INLINE void run(const LeanParams& params) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = warp_index();

    if (warp == 0) {
      shared.pipeline.init(lane_index(), kCopiers);
      shared.reduction.init(lane_index());
      if (lane_index() == 0) shared.previous_kernel_ended.init(1);
      cutlass::arch::fence_barrier_init();
    } else if (warp == 1) {
      prefetch_maps(params);
    }
    if constexpr (Cluster::kSize > 1)
      sync_cluster();
    else
      __syncthreads();

    if (warp >= Tile::kConsumerWarps) {
      if constexpr (kDonatesRegisters) cutlass::arch::warpgroup_reg_dealloc<ProducerRegisters>();
      if constexpr (kHasOffsets || kIsBlockScaled) {
        if (kCopiers || warp == Tile::kConsumerWarps) produce_with_warps(params, shared, warp - Tile::kConsumerWarps);
      } else {
        if (warp == Tile::kConsumerWarps && cute::elect_one_sync()) produce(params, shared);
      }
      Scheduler::producer_tail();
    } else {
      if constexpr (kDonatesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(params, shared, warp);
    }
  }

 private:
  // One lane for each tensor map, in the order of LeanParams.
  static LEAN_INLINE void prefetch_maps(const LeanParams& params) {
    const int out = lane_index() - 1 - kWeights, aux = out - kOutputs;
    bool is_used = (out < 0 && !(kCopiesTokens && lane_index() == 0)) || (aux >= 0 && aux < kWeights * LEAN_MAX_AUX && aux % LEAN_MAX_AUX < Mainloop::kScaleMaps);
    LEAN_UNROLL for (int i = 0; i < kOutputs; i++) is_used |= out == i && params.out_is_mapped[i];
    if (is_used) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&params.a_map + lane_index()));
    if (kResidual >= 0 && params.residual_is_mapped && lane_index() == 0)
      cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&params.residual_map));
  }

  // Keeps DRAM busy while the previous kernel finishes. This is safe even if that kernel is still writing the weight:
  // a prefetch delivers no value, and L2 is where its writes land. Once it has ended, a prefetch would only delay the loads.
  static LEAN_INLINE void prefetch_weight(const LeanParams& params, Shared& shared, const typename Mainloop::Loader& loader, const WorkTile& work) {
    if (!params.streams_weight) return;
    _Pragma("unroll 1") for (int k_tile = work.k_begin; k_tile < min(work.k_end, work.k_begin + kPrefetchedKTiles); k_tile++) {
      if (!kHasOffsets && shared.previous_kernel_ended.test_wait(0)) return;
      loader.prefetch_weight(k_tile);
    }
  }

  static LEAN_INLINE void produce(const LeanParams& params, Shared& shared) {
    const Scheduler scheduler(params);
    WorkTile work = scheduler.work(scheduler.first());
    typename Mainloop::Loader loader(params, work.origin());

    prefetch_weight(params, shared, loader, work);
    wait_for_previous_kernel();

    State state;
    for (int index = scheduler.first();;) {
      _Pragma("unroll 1") for (int k_tile = work.k_begin; k_tile < work.k_end; k_tile++, state.advance())
        loader.load(shared.stages[state.stage], k_tile, shared.pipeline.acquire(state, params.stage_bytes));
      Residual(params, shared.stages, shared.pipeline, state).load(work.origin());
      if ((index += scheduler.stride()) >= scheduler.count()) break;
      work = scheduler.work(index);
      loader = {params, work.origin()};
    }
    // Any earlier, and the next kernel's prefetch would compete with our loads instead of following them.
    let_next_kernel_start();
    shared.pipeline.drain(state);
  }

  // For schedulers that need a whole warp, and for stages that every thread copies a part of.
  static LEAN_INLINE void produce_with_warps(const LeanParams& params, Shared& shared, int warp) {
    const bool issues_tma = warp == 0;
    if constexpr (kHasOffsets) wait_for_previous_kernel();
    const Scheduler scheduler(params);
    State state;
    _Pragma("unroll 1") for (int index = scheduler.first(); index < scheduler.count(); index += scheduler.stride()) {
      const WorkTile work = scheduler.work(index);
      const typename Mainloop::Loader loader(params, work.origin());
      // The first loads still wait for the previous kernel, or for the indices.
      if ((!kHasOffsets || kIsGathered) && index == scheduler.first()) {
        if (issues_tma && cute::elect_one_sync()) prefetch_weight(params, shared, loader, work);
        wait_for_previous_kernel();
      }
      const Copies<Tile, Mainloop, kCopiers ? kCopiers : 32> copies(params, work);
      _Pragma("unroll 1") for (int k_tile = work.k_begin; k_tile < work.k_end; k_tile++, state.advance()) {
        if constexpr (kDividesStages)
          if (!issues_tma && state.stage % (kProducerWarps - 1) != warp - 1) continue;
        uint64_t* barrier = shared.pipeline.wait_until_free(state);
        __syncwarp();  // a lane that fell a whole phase behind would wait for the wrong one
        if (issues_tma && cute::elect_one_sync()) {
          shared.pipeline.expect(state, params.stage_bytes);
          loader.load(shared.stages[state.stage], k_tile, barrier);
        }
        if (!(kDividesStages && issues_tma)) copies.load(shared.stages[state.stage], k_tile, barrier);
      }
    }
    let_next_kernel_start();
    if constexpr (kCopiers > 0) wait_for_own_copies();
    shared.pipeline.drain(state);
  }

  static LEAN_INLINE void consume(const LeanParams& params, Shared& shared, int warp) {
    if (kHasOffsets || warp == 0) wait_for_previous_kernel();
    if (threadIdx.x == 0) shared.previous_kernel_ended.arrive();
    const Scheduler scheduler(params);
    const int turn = Tile::kPingPong ? warp / 4 : 0;
    Writer writer(params, shared.staging, warp);
    State state;
    state.skip(turn * scheduler.k_tiles(scheduler.first()));
    wait_for_previous_kernel();

    for (int index = scheduler.first() + turn * scheduler.stride(); index < scheduler.count();
         index += (Tile::kPingPong ? 2 : 1) * scheduler.stride()) {
      const WorkTile work = scheduler.work(index);
      const Coord origin = work.origin();
      Output output(params, {origin.row + Tile::first_row_of_warp(warp), origin.col, origin.batch, origin.begin, origin.end});
      const typename Mainloop::Multiplier multiplier(params, work, warp);
      typename Tile::Accumulators acc;
      LEAN_UNROLL for (int block = 0; block < Tile::kBlocks; block++) define_accumulators(acc[block]);

      // Taking turns also keeps a consumer from mistaking the other's phase of the pipeline for its own.
      if (Tile::kPingPong && index != scheduler.first()) cutlass::arch::NamedBarrier::sync(256, turn);
      const int last_stage = multiplier.issue(shared.stages, shared.pipeline, state, scheduler.k_tiles(index), acc);
      if constexpr (Tile::kPingPong) {
        if (index + scheduler.stride() < scheduler.count()) cutlass::arch::NamedBarrier::arrive(256, turn ^ 1);
        state.skip(scheduler.k_tiles(index + scheduler.stride()));
      }
      output.start();
      cute::warpgroup_wait<0>();
      Tile::each(acc, [](float& sum) { cute::warpgroup_fence_operand(sum); });  // or reads of it could move above the wait
      shared.pipeline.release(last_stage);
      multiplier.finish(acc);

      const Residual residual_loader(params, shared.stages, shared.pipeline, state);
      if constexpr (Scheduler::kDividesK) {
        if (scheduler.reduce(work, shared.reduction, shared.partials, warp, acc)) output.finish(acc, residual_loader, writer);
        if constexpr (!Scheduler::kIsPersistent) break;
      } else {
        output.finish(acc, residual_loader, writer);
      }
    }
    writer.drain();
  }
};

}  // namespace lean
