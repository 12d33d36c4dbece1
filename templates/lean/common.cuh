// What every lean kernel needs, on any arch.
#pragma once

#include "lean/cutlass.cuh"
#include "lean/params.h"

#define LEAN_INLINE __device__ __forceinline__
#define LEAN_UNROLL _Pragma("unroll")

namespace lean {

using bf16 = cutlass::bfloat16_t;
using fp16 = cutlass::half_t;
using fp32 = float;
using int32 = int;  // held in a float's bits

template <class...>
struct Types {};

struct Coord {
  int row, col, batch;  // a group counts as a batch
  int begin, end;       // of a tile's group, along the axis that the offsets divide
};

// The parameters of each horizontally fused GEMM. A CTA works on one of them.
template <class Params>
struct Parts {
  Params all[kParts];

  LEAN_INLINE const Params& own() const {
    int part = 0;
    LEAN_UNROLL for (int next = 1; next < kParts; next++) part += blockIdx.x >= all[next].first_cta;
    return all[part];
  }
};

// Among the CTAs that work on the same GEMM.
template <class Params>
LEAN_INLINE unsigned cta_index(const Params& params) { return kParts > 1 ? blockIdx.x - params.first_cta : blockIdx.x; }

LEAN_INLINE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is uniform, which keeps descriptors in uniform registers.
LEAN_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Programmatic dependent launch: no value in global memory may be used or written before the wait.
#if __CUDA_ARCH__ >= 900
LEAN_INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
LEAN_INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
LEAN_INLINE void wait_for_previous_kernel() {}
LEAN_INLINE void let_next_kernel_start() {}
#endif

template <class Element>
LEAN_INLINE Element* start_of(const LeanMatrix& matrix, int batch) {
  return static_cast<Element*>(matrix.data) + (kHasBatchAxis ? batch * matrix.batch_stride : 0);
}

template <class Element>
LEAN_INLINE Element& element_of(const LeanMatrix& matrix, int row, int col, int batch = 0) {
  return start_of<Element>(matrix, batch)[row * matrix.row_stride + col * matrix.col_stride];
}

// The row, along M, that a token reads of an epilogue input.
template <int Slot>
LEAN_INLINE int row_of_input(const LeanMatrix& input, unsigned token) {
  if constexpr (kRunsInputs >> Slot & 1) return token / unsigned(input.period);
  else if constexpr (kPeriodicInputs >> Slot & 1) return token % unsigned(input.period);
  else return token;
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
