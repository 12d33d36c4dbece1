"""Single kernels for quantised weights against float64. Those built for sm80 run here from their PTX."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.runtime.quantized import dequantize
from cutlass_backend.runtime.reference import evaluate
from cutlass_backend.spec import Accumulator, DType, Problem, WeightType, Zeros
from tests.kernels import MIXED_KERNELS
from tests.sm90.checks import assert_pdl_changes_nothing, assert_rounded_once, operands_of, randn
from tests.sm90.ragged import check_ragged_problems

WGMMA_INT4, DECODE_INT4, WGMMA_INT8, DECODE_INT8 = (MIXED_KERNELS[index] for index in (0, 11, 6, 14))


def kernels(condition=lambda spec: True):
    chosen = [kernel for kernel in MIXED_KERNELS if condition(kernel.spec)]
    return pytest.mark.parametrize("kernel", chosen, ids=lambda kernel: kernel.name)


def exact(kernel, a, b, *rest):
    sides, inputs = rest[: kernel.spec.side_operands], rest[kernel.spec.side_operands :]
    weight = dequantize(kernel.spec.weights, a.shape[1], b, *sides, dtype=torch.float64)
    return evaluate(kernel.spec.epilogue, a.double() @ weight, inputs)


def unrounded_operands(kernel, problem):
    """Scales are powers of two and offsets are multiples of them, so that no weight is rounded."""
    operands, weights = operands_of(kernel, problem), kernel.spec.weights
    if weights.scale_dtype:
        operands[2].copy_(2.0 ** torch.randint_like(operands[2], -9, -5))
    elif kernel.spec.dtype is DType.FP16:
        operands[0].mul_(2**-5)
    if weights.zeros is Zeros.OFFSET:
        operands[3].copy_(operands[2] * torch.randint_like(operands[2], -8, 8))
    return operands


@kernels()
def test_ragged_problems_inside_guard_bands(kernel):
    check_ragged_problems(kernel, unrounded_operands, exact)


@kernels(lambda spec: isinstance(spec.epilogue, Accumulator))
@pytest.mark.parametrize("size", [1, 2**-10, 2**10])
def test_each_weight_is_rounded_once_whatever_its_scale(kernel, size):
    a, b, *sides = operands_of(kernel, Problem(512, 264, 512))
    a.copy_(torch.eye(512))
    for side in sides[: 2 if kernel.spec.weights.zeros is Zeros.OFFSET else 1]:
        side.mul_(size)
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, *sides))
    assert ours == [kernel.name]
    precision = torch.finfo(out.dtype)
    expected = exact(kernel, a, b, *sides)
    torch.testing.assert_close(out.double(), expected, rtol=0.51 * precision.eps, atol=precision.tiny * precision.eps)


@kernels(lambda spec: spec.dtype is DType.FP16 and spec.side_operands and spec.weights.bits == 8)
def test_fp16_does_not_overflow_before_it_is_scaled(kernel):
    a, b, scales, *zeros = unrounded_operands(kernel, Problem(4, 64, 4096))
    a.abs_().mul_(8)
    b.view(torch.uint8).bitwise_and_(0x7E)  # all positive, and no NaN
    assert (a.double() @ b.double()).min() > torch.finfo(torch.float16).max
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, scales, *zeros))
    assert ours == [kernel.name]
    assert_rounded_once(out, exact(kernel, a, b, scales, *zeros))


@kernels(lambda spec: spec.weights.dtype is WeightType.FP8)
def test_every_e4m3_code_has_its_value(kernel):
    a, b, *sides = unrounded_operands(kernel, Problem(2, 256, 128))
    a.zero_()[:, 77] = 1
    b.view(torch.uint8)[77] = torch.arange(256)
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, *sides))
    assert ours == [kernel.name]
    assert out.isnan().sum() == 4
    torch.testing.assert_close(out, exact(kernel, a, b, *sides).to(out.dtype), equal_nan=True, atol=0, rtol=0)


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
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")
    n, k = 73728, 65536
    a, b, scales = randn(2, k), torch.randint(-128, 128, (n, k), dtype=torch.int8, device="cuda").T, randn(1, n)
    for kernel, inputs in [(WGMMA_INT8, [scales, scales]), (DECODE_INT8, [scales])]:
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, *inputs))  # noqa: B023
        assert ours == [kernel.name]
        assert_rounded_once(out[:, -16:], exact(kernel, a, *(x[:, -16:] for x in (b, *inputs))))
