"""Batched, 8-bit and TF32 GEMMs, and convolutions, through torch.compile."""

import pytest
import torch
from torch.nn import functional

from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import (
    ALONE,
    assert_close_in_norm,
    assert_rounded_once,
    check,
    ours_alone,
    poisoned,
    randn,
    timed_rows,
)
from tests.precision import tf32

pytestmark = pytest.mark.usefixtures("fresh_inductor")
E4M3, E5M2, FP32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float32
ALL_THREE = ALONE | {"max_autotune_gemm_backends": "ATEN,TRITON,CUTLASS_PLUGIN"}


def run_once(compiled, *inputs):
    """The result, and the name of the one kernel of ours that gave it."""
    compiled(*inputs)
    out, (name,) = poisoned(lambda: compiled(*inputs))
    return out, name


def fp8_operands(m, n, k, is_by_row, dtypes=(E4M3, E4M3)):
    """Small whole numbers, whose sums fit the tensor cores' short accumulators."""
    a, b = (randn(rows, k).round().to(dtype) for rows, dtype in zip((m, n), dtypes, strict=True))
    scales = (torch.rand(size if is_by_row else (), device="cuda") + 0.5 for size in [(m, 1), (1, n)])
    return a, b.T, *scales


def scaled(a, b, a_scales, b_scales, bias=None):
    return a.double() @ b.double() * a_scales.double() * b_scales.double() + (0 if bias is None else bias.double())


def test_heads_that_lie_side_by_side():
    def scores(qk):
        q, k = qk.view(200, 2, 6, 64).permute(1, 2, 0, 3)
        return torch.bmm(q, k.mT)

    (name,) = check(ours_alone(scores), scores, randn(200, 768))
    assert "_batched_" in name


def test_baddbmm_with_a_shared_bias_and_matrix():
    def baddbmm(c, a, b):
        return torch.baddbmm(c, a, b.expand(5, -1, -1), alpha=0.5, beta=-2)

    check(ours_alone(baddbmm), baddbmm, randn(77, 136), randn(5, 77, 72), randn(72, 136))


def test_bmm_with_every_size_symbolic():
    def bmm(a, b):
        return torch.bmm(a, b)

    compiled = ours_alone(bmm, dynamic=True)
    for index, (batches, m, n, k) in enumerate([(3, 24, 40, 32), (9, 5, 136, 200), (2, 700, 8, 64)]):
        a, b = randn(batches, m, k), randn(batches, k, n)
        torch._dynamo.mark_dynamic(a, 1, min=2, max=768)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check(compiled, bmm, a, b)


@pytest.mark.parametrize(
    ("shape", "is_by_row", "dtypes", "out_dtype"),
    [
        ((8352, 1536, 4096), True, (E4M3, E4M3), torch.bfloat16),
        ((3, 272, 528), False, (E5M2, E4M3), torch.float16),
        ((200, 272, 528), False, (E4M3, E5M2), FP32),
    ],
)
def test_scaled_mm(shape, is_by_row, dtypes, out_dtype):
    bias = [] if out_dtype is FP32 else [randn(shape[1], dtype=out_dtype)]
    inputs = *fp8_operands(*shape, is_by_row, dtypes), *bias
    out, _ = run_once(ours_alone(lambda *x: torch._scaled_mm(*x, out_dtype=out_dtype)), *inputs)
    torch.testing.assert_close(out, scaled(*inputs).to(out_dtype))


@pytest.mark.parametrize("is_fast", [False, True])
def test_fast_accumulation_only_when_asked(is_fast):
    """Positive terms make a short accumulator's truncation add up."""
    a, b = (randn(128, 8192).abs().to(E4M3) for _ in range(2))
    inputs = a, b.T, *(torch.ones((), device="cuda") for _ in range(2))
    out, name = run_once(ours_alone(lambda *x: torch._scaled_mm(*x, out_dtype=FP32, use_fast_accum=is_fast)), *inputs)
    assert ("_fast_" in name) == is_fast
    theirs, exact = torch._scaled_mm(*inputs, out_dtype=FP32, use_fast_accum=is_fast), scaled(*inputs)
    assert (out - exact).norm() <= 1.1 * (theirs - exact).norm()


def test_scale_result_is_declined():
    compiled = ours_alone(lambda *x: torch._scaled_mm(*x, scale_result=x[2], out_dtype=torch.bfloat16))
    inputs = fp8_operands(64, 64, 64, is_by_row=False)
    compiled(*inputs)
    out, ours = our_launches(lambda: compiled(*inputs))
    assert not ours
    assert_close_in_norm(out, torch._scaled_mm(*inputs, scale_result=inputs[2], out_dtype=torch.bfloat16).double())


def test_int8_is_exact_at_any_m():
    compiled = ours_alone(lambda a, b: torch._int_mm(a, b.T))
    for m in (1, 16, 2, 9, 17, 64):
        a, b = (torch.randint(-128, 128, (rows, 2064), dtype=torch.int8, device="cuda") for rows in (m, 136))
        if m > 1:
            torch._dynamo.mark_dynamic(a, 0, min=2, max=64)
        out, _ = run_once(compiled, a, b)
        assert torch.equal(out.double(), a.double() @ b.double().T)


@pytest.mark.parametrize("op", ["bmm", "scaled_mm", "int_mm"])
def test_aten_and_triton_are_timed_beside_ours(capfd, op):
    function, inputs = {
        "bmm": (torch.bmm, [randn(4, 128, 64), randn(4, 64, 128)]),
        "scaled_mm": (lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), fp8_operands(128, 128, 256, True)),
        "int_mm": (torch._int_mm, [randn(128, 256).to(torch.int8), randn(128, 256).to(torch.int8).T]),
    }[op]
    options = ALL_THREE | {"autotune_num_choices_displayed": None}
    out = torch.compile(lambda *x: function(*x), options=options)(*inputs)
    assert_close_in_norm(out, function(*inputs).double())
    assert len({name.strip("_").split("_")[0] for name in timed_rows(capfd, op)}) == 3


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_tf32_off_on_and_off_over_one_cache(switch):
    inputs = [randn(*size, dtype=FP32) for size in [(200, 516), (264, 516), (264,)]]
    exact = functional.linear(*(x.double() for x in inputs))
    for is_allowed in (False, True, False):
        torch.compiler.reset()
        with tf32(is_allowed, switch):
            compiled = ours_alone(lambda *x: functional.linear(*x))
            compiled(*inputs)
            out, ours = poisoned(lambda compiled=compiled: compiled(*inputs))
        assert len(ours) == is_allowed
        assert (out - exact).norm() < (2e-3 if is_allowed else 1e-5) * exact.norm()


@pytest.mark.parametrize("window", [16, 14])
def test_a_patch_embedding_beats_cudnn(window):
    def embed(x, weight, bias):
        return functional.conv2d(x, weight, bias, stride=window).flatten(2).mT

    inputs = randn(64, 3, 224, 224), randn(768, 3, window, window), randn(768)
    out, _ = run_once(ours_alone(embed), *inputs)
    assert out.stride() == embed(*inputs).stride()
    assert_close_in_norm(out[-2:], embed(inputs[0][-2:].double(), *(x.double() for x in inputs[1:])))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_1x1_convolutions(layout):
    inputs = randn(6, 72, 12, 10).contiguous(memory_format=layout), randn(136, 72, 1, 1)
    compiled = torch.compile(lambda x, w: functional.conv2d(x, w), options=ALONE | {"conv_1x1_as_mm": True})
    out, name = run_once(compiled, *inputs)
    assert out.is_contiguous(memory_format=layout)
    assert ("_batched_" in name) == (layout is torch.contiguous_format)
    assert_rounded_once(out, functional.conv2d(*(x.double() for x in inputs)))
