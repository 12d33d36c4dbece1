// CUTLASS's atoms for sm80. They are precompiled, so nothing here may depend on the kernel.
#pragma once

#include "lean/cutlass.cuh"

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/integer_sequence.hpp>
