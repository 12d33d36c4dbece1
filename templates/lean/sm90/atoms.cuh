// The Hopper atoms that lean kernels take from CUTLASS, and the few instructions that it lacks.
#pragma once

#include "lean/common.cuh"
#include "lean/sm90/cutlass.cuh"

namespace lean {

using cute::SM90::GMMA::Major;
using ArrivalBarrier = cutlass::arch::ClusterBarrier;
using ByteBarrier = cutlass::arch::ClusterTransactionBarrier;

// Orders no memory: what follows it is either fenced already, or has its own barrier.
LEAN_INLINE void sync_cluster() {
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// A tile's first WGMMA ignores what its accumulators hold, so they need no value. But CUDA 12 takes an undefined one
// for a write between two WGMMAs, and then makes each wait for the last (C7515). Later compilers skip these zeros.
template <int Count>
LEAN_INLINE void define_accumulators(float (&acc)[Count]) {
#if __CUDACC_VER_MAJOR__ < 13
  LEAN_UNROLL for (int i = 0; i < Count; i++) acc[i] = 0, cute::warpgroup_fence_operand(acc[i]);
#endif
}

// Where TMA's swizzle puts the byte that a box with rows of this width would have at `plain`.
template <int RowBytes>
LEAN_INLINE unsigned swizzled(unsigned plain) { return plain ^ (plain / 128 % (RowBytes / 16) * 16); }

using CacheHint = cute::TMA::CacheHintSm90;

// A weight that is read once should not push the activations out of L2.
LEAN_INLINE CacheHint weight_hint(const LeanParams& params) {
  return params.streams_weight ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
}

// A batched or grouped kernel's tensor maps have a third dimension. With `Multicasts`, the box lands in each CTA of the mask.
template <bool Multicasts>
LEAN_INLINE void load_box(void* to, const LeanTensorMap* map, int x, int y, int batch, uint16_t mask, CacheHint hint, uint64_t* barrier) {
  const auto load = [&](auto... at) {
    if constexpr (Multicasts) cute::SM90_TMA_LOAD_MULTICAST::copy(map, barrier, mask, uint64_t(hint), to, at...);
    else cute::SM90_TMA_LOAD::copy(map, barrier, uint64_t(hint), to, at...);
  };
  if constexpr (kHasBatchAxis) load(x, y, batch);
  else load(x, y);
}

LEAN_INLINE void store_box(const void* from, const LeanTensorMap* map, int x, int y, int batch) {
  if constexpr (kHasBatchAxis) cute::SM90_TMA_STORE::copy(map, from, x, y, batch);
  else cute::SM90_TMA_STORE::copy(map, from, x, y);
}

LEAN_INLINE void prefetch_box(const LeanTensorMap* map, int x, int y, int batch, CacheHint hint) {
  if constexpr (kHasGroups)
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::
                 "l"(map), "r"(x), "r"(y), "r"(batch), "l"(uint64_t(hint)) : "memory");
  else
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::
                 "l"(map), "r"(x), "r"(y), "l"(uint64_t(hint)) : "memory");
}

// TMA without a tensor map, for one run of bytes.
LEAN_INLINE void load_bytes(void* to, const void* from, int count, CacheHint hint, uint64_t* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
               "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(count), "r"(cute::cast_smem_ptr_to_uint(barrier)),
               "l"(uint64_t(hint)) : "memory");
}

LEAN_INLINE void prefetch_bytes(const void* from, int count, CacheHint hint) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" :: "l"(from), "r"(count), "l"(uint64_t(hint)) : "memory");
}

// Stores to a peer's shared memory, counting the bytes on its barrier. Pointers name our own copies.
LEAN_INLINE void send_to_peer(int rank, float4* slot, ByteBarrier* barrier, const float* values) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::
               "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), rank)),
               "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(barrier), rank)),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

}  // namespace lean
