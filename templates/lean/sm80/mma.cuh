// The mma.sync atom for dense 16-bit operands.
#pragma once

#include "lean/common.cuh"

#include <cute/arch/mma_sm80.hpp>

namespace lean {

template <class Element>
using WarpMma = cute::conditional_t<cute::is_same_v<Element, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;

}  // namespace lean
