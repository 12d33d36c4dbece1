"""Batched, 8-bit and TF32 GEMMs with nothing to fuse, which join Inductor's own autotuning."""

import logging

import pytest
import torch
from torch._inductor.kernel import mm
from torch.nn import functional

from cutlass_backend import Epilogue, GemmSpec
from cutlass_backend.autotune import measurement
from cutlass_backend.spec import Problem
from tests.lowering.on_cpu import run
from tests.lowering.test_selection import ALL_THREE, ALONE, makers
from tests.precision import SWITCHES, tf32

E4M3, E5M2, FP32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float32
INT8 = GemmSpec("fp32", operands="int8", out_dtype="int32")
WITH_ATEN = ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}


def specs_of(lowering, function, *tensors, options=ALONE):
    lowering.compile(lambda *tensors: function(*tensors), *tensors, options=options)
    return [plan.spec for plan in lowering.plans]


def scaled(a, b, bias=None):
    epilogue = Epilogue.acc() * Epilogue.input(0, a, "fp32") * Epilogue.input(1, b, "fp32")
    return epilogue + Epilogue.input(2, "row", bias) if bias else epilogue


def fp8_operands(lowering, a_scales=(), b_scales=(), dtypes=(E4M3, E4M3)):
    a, b = lowering.tensor(256, 512, dtype=dtypes[0]), lowering.tensor(512, 384, dtype=dtypes[1], stride=(1, 512))
    return a, b, lowering.tensor(*a_scales, dtype=FP32), lowering.tensor(*b_scales, dtype=FP32)


@pytest.mark.parametrize(
    ("a_stride", "b_stride", "layouts"),
    [
        (None, None, ("row", "row")),
        ((64, 256, 1), (64, 1, 256), ("row", "column")),  # heads that lie side by side
        ((0, 1, 128), (0, 128, 1), ("column", "row")),
    ],
)
def test_bmm(lowering, a_stride, b_stride, layouts):
    tensors = lowering.tensor(4, 128, 64, stride=a_stride), lowering.tensor(4, 64, 128, stride=b_stride)
    expected = GemmSpec("bf16", a_layout=layouts[0], b_layout=layouts[1], batched=True)
    assert specs_of(lowering, torch.bmm, *tensors, options=ALL_THREE) == [expected]
    assert makers(lowering.autotuned[0]) == {"bmm", "triton", "cutlass"}


@pytest.mark.parametrize(
    ("shape", "broadcast"), [((40,), "row"), ((3, 1, 40), "row"), ((24, 1), "column"), ((3, 24, 40), "full")]
)
def test_baddbmm_values(cpu, shape, broadcast):
    inputs = [torch.randn(size).bfloat16() for size in (shape, (3, 24, 32), (3, 32, 40))]
    (spec,) = run(cpu, lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5, beta=2), inputs)
    assert spec.epilogue == Epilogue.acc() * 0.5 + Epilogue.input(0, broadcast, "bf16") * 2


def test_bmm_with_every_size_symbolic(cpu):
    compiled = torch.compile(lambda a, b: torch.bmm(a, b), options=ALONE, dynamic=True)
    for index, (batches, m, n, k) in enumerate([(3, 24, 40, 32), (5, 7, 16, 64), (2, 300, 8, 16)]):
        a, b = torch.randn(batches, m, k).bfloat16(), torch.randn(batches, k, n).bfloat16()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(compiled(a, b), a @ b)
        assert cpu.launches[-1][1][0].shape == a.shape


def test_attention_is_tuned_at_square_scores(lowering, empty_cache, monkeypatch):
    problems = []
    time_kernels = measurement.time_kernels
    monkeypatch.setattr(
        measurement, "time_kernels", lambda spec, size, *rest: problems.append(size) or time_kernels(spec, size, *rest)
    )
    q = lowering.tensor(256, 200, 64)
    torch._dynamo.mark_dynamic(q, 1)
    assert specs_of(lowering, lambda q: q @ q.mT, q) == [GemmSpec("bf16", batched=True)]
    assert all(problem.m == problem.n for problem in problems)
    assert problems[-1] == Problem(512, 512, 64, 256)


def test_matrices_that_are_misaligned_in_their_batch(lowering, caplog):
    caplog.set_level(logging.INFO, "cutlass_backend")
    assert not specs_of(lowering, torch.bmm, lowering.tensor(4, 8, 64, stride=(516, 64, 1)), lowering.tensor(4, 64, 8))
    assert "516 elements apart" in caplog.text


@pytest.mark.parametrize("options", [ALONE, ALONE | {"coordinate_descent_tuning": True}])
def test_last_tokens_share_one_pass_over_the_weight(lowering, options):
    def last_tokens(x, w):
        return torch.bmm(x[:, -1:], w.T.expand(4, -1, -1))

    tensors = lowering.tensor(4, 16, 512), lowering.tensor(1024, 512)
    assert specs_of(lowering, last_tokens, *tensors, options=options) == [GemmSpec("bf16")]


def test_an_fp32_result(lowering):
    tensors = lowering.tensor(128, 64), lowering.tensor(128, 64)
    specs = specs_of(lowering, lambda a, b: torch.mm(a, b.T, out_dtype=FP32), *tensors)
    assert specs == [GemmSpec("bf16", out_dtype="fp32")]


@pytest.mark.parametrize(
    ("scales", "broadcasts"),
    [
        (((), ()), ("scalar", "scalar")),
        (((1, 1), (1, 1)), ("scalar", "scalar")),
        (((256, 1), (1, 384)), ("column", "row")),
    ],
)
def test_scales_and_bias(lowering, scales, broadcasts):
    tensors = *fp8_operands(lowering, *scales), lowering.tensor(384)
    specs = specs_of(lowering, lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), *tensors, options=ALL_THREE)
    assert specs == [GemmSpec("bf16", operands="fp8", epilogue=scaled(*broadcasts, "bf16"))]


@pytest.mark.parametrize(
    ("dtypes", "e5m2", "out_dtype", "is_fast"),
    [((E4M3, E4M3), None, torch.float16, True), ((E5M2, E4M3), "a", FP32, False), ((E4M3, E5M2), "b", FP32, False)],
)
def test_fp8_types_and_accumulation(lowering, dtypes, e5m2, out_dtype, is_fast):
    def function(*operands):
        return torch._scaled_mm(*operands, out_dtype=out_dtype, use_fast_accum=is_fast)

    epilogue = scaled("scalar", "scalar")
    expected = GemmSpec(out_dtype, operands="fp8", e5m2=e5m2, fast_accumulation=is_fast, epilogue=epilogue)
    assert specs_of(lowering, function, *fp8_operands(lowering, dtypes=dtypes)) == [expected]


@pytest.mark.skipif(not hasattr(mm, "tuned_scaled_mm_v2"), reason="this torch does not autotune it")
def test_functional_scaled_mm(lowering):
    def function(a, b, a_scales, b_scales):
        by_row = functional.ScalingType.RowWise
        return functional.scaled_mm(a, b, a_scales, by_row, b_scales, by_row)

    specs = specs_of(lowering, function, *fp8_operands(lowering, (256, 1), (1, 384)))
    assert specs == [GemmSpec("bf16", operands="fp8", epilogue=scaled("column", "row"))]


@pytest.mark.parametrize(
    ("function", "scales", "reason"),
    [
        (lambda *x: torch._scaled_mm(*x, scale_result=x[2], out_dtype=FP32), (), "scale_result"),
        (lambda *x: torch._scaled_mm(*x), (), "the result is torch.float8_e4m3fn"),
        (lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), ((256, 4), (4, 384)), "block scales"),
    ],
)
def test_declined_fp8(lowering, caplog, function, scales, reason):
    caplog.set_level(logging.INFO, "cutlass_backend")
    assert not specs_of(lowering, function, *fp8_operands(lowering, *scales))
    assert "_scaled_mm" in lowering.code
    assert reason in caplog.text


def test_fp8_values(cpu):
    a, b = torch.randn(24, 64).to(E4M3), torch.randn(48, 64).to(E4M3).T
    inputs = [a, b, torch.tensor(0.5), torch.tensor(3.0), torch.randn(48).bfloat16()]
    (spec,) = run(cpu, lambda *x: torch._scaled_mm(*x, out_dtype=torch.bfloat16), inputs)
    assert spec.operands == "fp8"


@pytest.mark.parametrize("m", [1, 16, 40])
def test_int8_is_exact_and_is_checked_on_real_codes(cpu, m):
    a, b = (torch.randint(-128, 128, (rows, 64), dtype=torch.int8) for rows in (m, 48))
    out = torch.compile(lambda a, b: torch._int_mm(a, b.T), options=ALONE)(a, b)
    assert torch.equal(out, a.int() @ b.int().T)
    assert {spec for spec, _ in cpu.launches} == {INT8}
    assert all(x.any() for x in cpu.launches[0][1])


@pytest.mark.parametrize("pinned", ["", "*x48x64 aten"])
def test_int8_with_a_symbolic_m_never_calls_aten_directly(lowering, monkeypatch, pin, pinned):
    pin(pinned)
    monkeypatch.setattr(
        measurement, "time_kernels", lambda _s, _p, choices, _d: {x: 2.0 if x else 1.0 for x in choices}
    )
    a, b = lowering.tensor(32, 64, dtype=torch.int8), lowering.tensor(48, 64, dtype=torch.int8)
    torch._dynamo.mark_dynamic(a, 0)
    assert specs_of(lowering, lambda a, b: torch._int_mm(a, b.T), a, b, options=WITH_ATEN) == [INT8]


@pytest.mark.parametrize("switch", SWITCHES)
def test_tf32_only_while_it_is_allowed(lowering, switch):
    tensors = [lowering.tensor(*size, dtype=FP32) for size in [(128, 64), (256, 64), (256,)]]
    for is_allowed in (False, True, False):
        with tf32(is_allowed, switch):
            assert [spec.tf32 for spec in specs_of(lowering, functional.linear, *tensors)] == [True] * is_allowed


def test_tf32_needs_both_operands_along_k(lowering, caplog):
    caplog.set_level(logging.INFO, "cutlass_backend")
    tensors = [lowering.tensor(4, 64, 64, dtype=FP32) for _ in range(2)]
    with tf32(True):
        assert specs_of(lowering, lambda a, b: a @ b.mT, *tensors) == [GemmSpec("fp32", tf32=True, batched=True)]
        assert not specs_of(lowering, torch.bmm, *tensors)
    assert "contiguous along K" in caplog.text


def test_nvidias_override_forbids_tf32(lowering, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with tf32(True):
        assert not specs_of(lowering, functional.linear, *(lowering.tensor(64, 64, dtype=FP32) for _ in range(2)))


def test_a_cached_tf32_graph_is_not_reused_once_tf32_is_off(cpu):
    inputs = [torch.randn(24, 32), torch.randn(40, 32)]
    for is_allowed in (False, True, False, True):
        torch.compiler.reset()
        with tf32(is_allowed):
            assert len(run(cpu, lambda a, b: a @ b.T, inputs)) == is_allowed


def test_sm80_leaves_them_all_to_aten(lowering):
    lowering.card.major = 8
    assert not specs_of(lowering, torch.bmm, lowering.tensor(4, 64, 64), lowering.tensor(4, 64, 64))
    a = lowering.tensor(64, 64, dtype=torch.int8)
    assert not specs_of(lowering, lambda a: torch._int_mm(a, a.T), a)
    assert "extern_kernels._int_mm(" in lowering.code


def test_scales_that_the_graph_makes(cpu):
    def function(a, b):
        return torch._scaled_mm(a, b.T, torch.full([], 2.0), torch.ones([]), out_dtype=torch.bfloat16)

    (spec,) = run(cpu, function, [torch.randn(rows, 64).to(E4M3) for rows in (24, 48)])
    assert spec.epilogue == scaled("scalar", "scalar")
