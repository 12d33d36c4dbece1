// The Ampere instructions that lean kernels use: mma.sync, ldmatrix and cp.async.
#pragma once

#include "lean/common.cuh"
#include "lean/sm80/cutlass.cuh"

namespace lean {

template <class Element>
using WarpMma = cute::conditional_t<cute::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;

// Writes 16 bytes, of which those after the first `bytes` are zeros and are not read.
LEAN_INLINE void copy_async(void* to, const char* from, int bytes, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
               :: "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(bytes), "r"(int(is_wanted)));
}

LEAN_INLINE void copy_8_bytes_async(void* to, const char* from, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 8; }"
               :: "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(int(is_wanted)));
}

LEAN_INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until all threads' copies have barrier, but for the latest Pending commits.
template <int Pending>
LEAN_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
  __syncthreads();
}

}  // namespace lean
