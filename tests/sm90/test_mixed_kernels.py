"""Single kernels for quantised weights against float64."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Problem
from tests.gpu.checks import (
    assert_pdl_changes_nothing,
    assert_rounded_once,
    exact,
    operands_of,
    randn,
    unrounded_operands,
)
from tests.gpu.suite import require_memory
from tests.kernels import MIXED_KERNELS

WGMMA_INT4, DECODE_INT4, WGMMA_INT8, DECODE_INT8 = (MIXED_KERNELS[index] for index in (0, 11, 6, 14))


@pytest.mark.parametrize("kernel", [WGMMA_INT8, DECODE_INT8, DECODE_INT4], ids=["wgmma", "decode", "decode-int4"])
def test_nan_and_infinity_stay_in_their_rows(kernel):
    a, *rest = unrounded_operands(kernel, Problem(7, 264, 520))
    a[3, 519], a[5, 8] = torch.nan, torch.inf
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, *rest))
    assert ours == [kernel.name]
    torch.testing.assert_close(out, exact(kernel, a, *rest).bfloat16(), equal_nan=True, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("kernel", [WGMMA_INT4, DECODE_INT4], ids=["split", "decode"])
def test_results_repeat_and_do_not_depend_on_other_rows(kernel):
    a, *rest = operands_of(kernel, Problem(16, 512, 3584))
    results, ours = our_launches(lambda: [cutlass_backend.run(kernel, a, *rest) for _ in range(200)])
    assert len(ours) == 200
    assert all(torch.equal(result, results[0]) for result in results)
    assert torch.equal(cutlass_backend.run(kernel, a[5:], *rest), results[0][5:])


@pytest.mark.parametrize("kernel", [WGMMA_INT4, DECODE_INT4], ids=["wgmma", "decode"])
def test_operands_that_the_previous_kernel_has_just_written(kernel):
    """With PDL each launch starts before the one that writes its codes, scales and activations has ended."""
    first, b, scales, points, bias = operands_of(kernel, Problem(1024, 1024, 1024))
    weight = b, scales.mul_(2**-6), points, bias.mul_(2**-6)

    def chain(settle):
        x = first
        for _ in range(6):
            fresh = cutlass_backend.run(kernel, x, *weight)
            settle()
            x = cutlass_backend.run(kernel, fresh, fresh.view(torch.uint8)[:, :512].T, fresh[-8:], points, fresh[-1])
            x.clamp_(-0.1, 0.1)
        return x

    assert_pdl_changes_nothing(chain, launches=12)


def test_a_weight_above_4_gb():
    require_memory(16)
    n, k = 73728, 65536
    a, b, scales = randn(2, k), torch.randint(-128, 128, (n, k), dtype=torch.int8, device="cuda").T, randn(1, n)
    for kernel, inputs in [(WGMMA_INT8, [scales, scales]), (DECODE_INT8, [scales])]:
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, *inputs))  # noqa: B023
        assert ours == [kernel.name]
        assert_rounded_once(out[:, -16:], exact(kernel, a, *(x[:, -16:] for x in (b, *inputs))))
