// The headers of CUTLASS that every lean kernel needs. They are precompiled, so nothing here may depend on the kernel.
// Staying clear of cute/tensor.hpp and everything above it is what keeps builds short.
#pragma once

#include <cute/config.hpp>
// Under NVRTC, CUTLASS 4.2 redeclares tuple_size in a way that CCCL 13.3 rejects.
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD

// This comes first, since CUTLASS 4.4 to 4.8 have an include cycle that otherwise leaves FP_NAN undefined under NVRTC.
#include <cutlass/platform/platform.h>

#include <cutlass/bfloat16.h>
#include <cutlass/half.h>
#include <cute/util/type_traits.hpp>
