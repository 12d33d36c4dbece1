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

// The 16-bit element at an Offset, or zero if that is not among the first `bytes`. In C++, each would get an address of its own.
template <int Offset>
LEAN_INLINE uint32_t element_at(const char* from, int bytes) {
  uint32_t element = 0;
  asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, %3; @p ld.global.nc.u16 %0, [%1 + %3]; }" : "+r"(element) : "l"(from), "r"(bytes), "n"(Offset));
  return element;
}

template <int Offset>
LEAN_INLINE uint32_t pair_at(const char* from, int bytes) { return element_at<Offset>(from, bytes) | element_at<Offset + 2>(from, bytes) << 16; }

// As `copy_async`, from an address that is only a multiple of Alignment. cp.async cannot copy single 16-bit elements, so they pass through registers.
template <int Alignment>
LEAN_INLINE void copy_piece(char* to, const char* from, int bytes, bool is_wanted) {
  if constexpr (Alignment == 16) {
    copy_async(to, from, bytes, is_wanted);
  } else if constexpr (Alignment > 2) {
    LEAN_UNROLL for (int done = 0; done < 16; done += Alignment)
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %4, %2; }"
                   :: "r"(cute::cast_smem_ptr_to_uint(to) + done), "l"(from + done), "r"(min(max(bytes - done, 0), Alignment)), "r"(int(is_wanted)), "n"(Alignment));
  } else {
    const int read = is_wanted ? bytes : 0;
    const uint4 piece = {pair_at<0>(from, read), pair_at<4>(from, read), pair_at<8>(from, read), pair_at<12>(from, read)};
    if (is_wanted) *reinterpret_cast<uint4*>(to) = piece;
  }
}

LEAN_INLINE void copy_8_bytes_async(void* to, const char* from, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 8; }"
               :: "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(int(is_wanted)));
}

LEAN_INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until all threads' copies have arrived, but for the latest Pending commits.
template <int Pending>
LEAN_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
  __syncthreads();
}

}  // namespace lean
