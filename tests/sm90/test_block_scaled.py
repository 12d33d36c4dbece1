"""Block-scaled FP8, alone and through its op."""

import pytest
import torch

import cutlass_backend
from cutlass_backend import ops
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Problem
from tests.gpu.checks import assert_close_in_norm, assert_pdl_changes_nothing, operands_of, poisoned, randn
from tests.grouped import GROUPED_KERNELS

KERNELS = [kernel for kernel in GROUPED_KERNELS if kernel.spec.block_scaled and not kernel.spec.grouped]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


@each_kernel
def test_a_scale_reaches_only_its_own_block(kernel):
    a, b, b_scales, a_scales, bias = operands_of(kernel, Problem(300, 456, 640))
    b_scales[3, 2] = a_scales[131, 4] = torch.nan
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, b_scales, a_scales, bias))
    assert ours == [kernel.name]
    expected = torch.zeros_like(out, dtype=torch.bool)
    expected[131] = expected[:, 256:384] = True
    assert torch.equal(out.isnan(), expected)


@each_kernel
def test_scales_that_the_previous_kernel_has_just_written(kernel):
    a, b, b_scales, first, bias = operands_of(kernel, Problem(1024, 1024, 1024))

    def chain(settle):
        a_scales = first
        for _ in range(6):
            out = cutlass_backend.run(kernel, a, b, b_scales, a_scales, bias)
            settle()
            a_scales = out[:, -8:].float().clamp_(-1, 1)
        return out

    assert_pdl_changes_nothing(chain, launches=6)


@pytest.mark.parametrize("m", [1, 16, 300])
def test_the_op(m):
    a, w = (randn(rows, 512).to(torch.float8_e4m3fn) for rows in (m, 576))
    given = [a, w.t(), torch.rand(5, 4, device="cuda").t(), torch.rand(m, 4, device="cuda"), randn(576)]
    ops.block_scaled_mm(*given, torch.bfloat16)
    out, ours = poisoned(lambda: ops.block_scaled_mm(*given, torch.bfloat16))
    assert ["fp8_block" in name for name in ours] == [True]
    assert_close_in_norm(out.cpu(), ops.block_scaled_mm(*(x.cpu() for x in given), torch.float32))
