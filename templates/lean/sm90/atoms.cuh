// The CUTLASS atoms that lean kernels are made of, and the few instructions that it lacks.
// Staying clear of cute/tensor.hpp and everything above it is what keeps builds short.
#pragma once

#include <cute/config.hpp>
// Under NVRTC, CUTLASS 4.2 redeclares tuple_size in a way that CCCL 13.3 rejects.
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "lean/params.h"

#define LEAN_INLINE __device__ __forceinline__
#define LEAN_UNROLL _Pragma("unroll")

namespace lean {

using bf16 = cutlass::bfloat16_t;
using fp16 = cutlass::half_t;
using fp32 = float;

using ArrivalBarrier = cutlass::arch::ClusterBarrier;
using ByteBarrier = cutlass::arch::ClusterTransactionBarrier;

LEAN_INLINE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is uniform, which keeps descriptors in uniform registers.
LEAN_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Orders no memory: what follows it is either fenced already, or has its own barrier.
LEAN_INLINE void sync_cluster() {
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// Programmatic dependent launch: no value in global memory may be used or written before this.
LEAN_INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
LEAN_INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

using CacheHint = cute::TMA::CacheHintSm90;

LEAN_INLINE void prefetch_box(const LeanTensorMap* map, int x, int y, CacheHint hint) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::
               "l"(map), "r"(x), "r"(y), "l"(uint64_t(hint)) : "memory");
}

// Stores to a peer's shared memory, counting the bytes on its barrier. Pointers name our own copies.
LEAN_INLINE void send_to_peer(int rank, float4* slot, ByteBarrier* barrier, const float* values) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::
               "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), rank)),
               "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(barrier), rank)),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

template <class Element>
LEAN_INLINE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (cute::is_same_v<Element, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace lean
