"""Which spec each graph becomes, and why others are declined."""

import logging

import pytest
import torch

from cutlass_backend import CutlassBackendWarning, Epilogue, GemmSpec
from cutlass_backend.autotune import measurement
from cutlass_backend.bench.compiled import Block
from cutlass_backend.bench.report import DEMO_TOKENS, DEMO_WIDTH
from cutlass_backend.cli.bench import block_kernels
from cutlass_backend.spec import Gpu
from tests.lowering.test_selection import ALL_THREE, ALONE

# Timing a fusion needs a GPU. Without it, Inductor also selects at once instead of in the scheduler.
UNTIMED_FUSION = ALONE | {
    flag: False
    for flag in ("benchmark_epilogue_fusion", "benchmark_template_fusion")
    if hasattr(torch._inductor.config, flag)
}


@pytest.mark.parametrize("a_layout", ["row", "column"])
@pytest.mark.parametrize("b_layout", ["row", "column"])
def test_layouts(lowering, a_layout, b_layout):
    a = lowering.tensor(200, 72, dtype=torch.float16, stride=(72, 1) if a_layout == "row" else (1, 200))
    b = lowering.tensor(72, 136, dtype=torch.float16, stride=(136, 1) if b_layout == "row" else (1, 72))
    lowering.compile(lambda a, b: a @ b, a, b, options=ALONE)
    assert [plan.spec for plan in lowering.plans] == [GemmSpec("fp16", a_layout=a_layout, b_layout=b_layout)]


@pytest.mark.parametrize(
    ("shape", "broadcast"),
    [((128,), "row"), ((1, 128), "row"), ((128, 1), "column"), ((128, 128), "full")],
)
def test_bias_forms(lowering, shape, broadcast):
    tensors = lowering.tensor(*shape), lowering.tensor(128, 64), lowering.tensor(64, 128)
    lowering.compile(lambda c, a, b: torch.addmm(c, a, b, alpha=0.5, beta=-2), *tensors, options=ALONE)
    assert lowering.plans[0].spec.epilogue == Epilogue.acc() * 0.5 + Epilogue.input(0, broadcast, "bf16") * -2


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_scalar_bias(lowering, shape):
    tensors = lowering.tensor(*shape), lowering.tensor(128, 64), lowering.tensor(64, 128)
    lowering.compile(lambda c, a, b: torch.addmm(c, a, b), *tensors, options=ALONE)
    (bias,) = lowering.plans[0].spec.epilogue.inputs
    assert bias.broadcast in ("scalar", "full")  # some releases expand it into a buffer first


def test_zero_beta_never_reads_the_bias(lowering):
    tensors = lowering.tensor(128), lowering.tensor(128, 64), lowering.tensor(64, 128)
    lowering.compile(lambda c, a, b: torch.addmm(c, a, b, beta=0), *tensors, options=ALONE)
    assert lowering.plans[0].spec.epilogue == Epilogue.acc()


def test_operands_computed_in_the_graph(lowering):
    tensors = lowering.tensor(4, 32, 64), lowering.tensor(128, 64, dtype=torch.float32)
    lowering.compile(lambda x, w: (x.relu() @ w.bfloat16().T).sin(), *tensors, options=UNTIMED_FUSION)
    assert [plan.spec for plan in lowering.plans] == [GemmSpec("bf16")]


@pytest.mark.parametrize(
    ("dtype", "options", "is_merged"),
    [
        (torch.bfloat16, UNTIMED_FUSION, False),
        (torch.float32, UNTIMED_FUSION, True),
        (torch.bfloat16, UNTIMED_FUSION | {"max_autotune_gemm_backends": "ATEN"}, True),
    ],
)
def test_a_sum_of_gemms_stays_two_gemms_when_we_can_run_them(lowering, dtype, options, is_merged):
    tensors = [lowering.tensor(128, 128, dtype=dtype) for _ in range(4)]
    code = lowering.compile(lambda a, b, c, d: a @ b + c @ d, *tensors, options=options)
    assert ("_mm_plus_mm(" in code) == is_merged
    assert is_merged or (lowering.plans and "extern_kernels." not in code)


def test_inside_a_subgraph(lowering):
    def branches(flag, a, b):
        return torch.cond(flag, lambda a, b: a @ b, lambda a, b: (a @ b).relu(), (a, b))

    tensors = lowering.tensor(dtype=torch.bool), lowering.tensor(128, 64), lowering.tensor(64, 128)
    lowering.compile(branches, *tensors, options=UNTIMED_FUSION)
    assert lowering.plans


@pytest.mark.parametrize(
    ("function", "a", "b", "dtype", "reason"),
    [
        (torch.mm, (64, 64), (64, 64), torch.float32, "does not allow TF32"),
        (torch.mm, (64, 64), (64, 64), torch.float64, "no kernels for torch.float64"),
        (torch.mm, (64, 30), (30, 64), torch.bfloat16, "a has strides (30, 1)"),
        (torch.mm, (64, 64), (64, 36), torch.bfloat16, "b has strides (36, 1)"),
        (lambda a, b: a[1:4097].view(64, 64) @ b, (5000,), (64, 64), torch.bfloat16, "16-byte boundary"),
        (torch.bmm, (4, 64, 4), (4, 4, 64), torch.bfloat16, "K is under 8"),
    ],
)
def test_declines_give_their_reason_and_leave_aten(lowering, caplog, function, a, b, dtype, reason):
    caplog.set_level(logging.INFO, "cutlass_backend")
    tensors = lowering.tensor(*a, dtype=dtype), lowering.tensor(*b, dtype=dtype)
    assert "extern_kernels." in lowering.compile(lambda a, b: function(a, b), *tensors, options=ALONE)
    assert not lowering.plans
    assert reason in caplog.text


@pytest.mark.parametrize("options", [ALONE, ALL_THREE])
def test_symbolic_m_gets_a_winner_for_each_range(lowering, empty_cache, options):
    x = lowering.tensor(2048, 4096)
    torch._dynamo.mark_dynamic(x, 0)
    lowering.compile(torch.nn.functional.linear, x, lowering.tensor(4096, 4096), lowering.tensor(4096), options=options)
    (plan,) = lowering.plans
    smallest, largest = plan.ranges[0].kernel.config, plan.ranges[-1].kernel.config
    assert smallest.swap
    assert smallest.tile_n == 16
    assert largest.tile_m * largest.tile_n >= 128 * 128
    assert len(plan.kernels) <= 24


def test_ranges_stop_at_a_known_upper_bound(lowering, empty_cache):
    x = lowering.tensor(24, 512)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=32)
    lowering.compile(lambda x, w: x @ w.T, x, lowering.tensor(4096, 512), options=ALONE)
    assert lowering.plans[0].ranges[-1].max_m == 32


def test_a_range_that_does_not_fit_in_memory_leaves_the_others_to_us(lowering, empty_cache, monkeypatch):
    def time_kernels(spec, problem, *rest, healthy=measurement.time_kernels):
        if problem.m > 4096:
            raise torch.OutOfMemoryError
        return healthy(spec, problem, *rest)

    x, weight = lowering.tensor(8, 512), lowering.tensor(4096, 512)
    torch._dynamo.mark_dynamic(x, 0)
    with monkeypatch.context() as full, pytest.warns(CutlassBackendWarning, match="too little free GPU memory"):
        full.setattr(measurement, "time_kernels", time_kernels)
        lowering.compile(lambda x, w: x @ w.T, x, weight, options=ALONE)
    *tuned, untuned = lowering.plans[0].ranges
    assert (tuned[-1].max_m, untuned.kernel) == (4096, None)
    lowering.compile(lambda x, w: x @ w.T, x, weight, options=ALONE)
    assert all(kernel for _, kernel in lowering.plans[0].ranges)


def test_static_and_symbolic_shapes_keep_their_own_times(lowering, empty_cache, monkeypatch):
    monkeypatch.setattr(
        measurement, "time_kernels", lambda _s, _p, choices, _d: {x: 0.1 if x else 0.2 for x in choices}
    )
    options = ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}
    for is_symbolic in (False, True, False, True):
        x = lowering.tensor(64, 512)
        if is_symbolic:
            torch._dynamo.mark_dynamic(x, 0)
        lowering.compile(lambda x, w: x @ w.T, x, lowering.tensor(1024, 512), options=options)
        assert lowering.plans


def test_the_demo_builds_the_kernels_that_its_block_would_autotune(lowering, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, is_causal: q + k + v)
    with torch.device("meta"):
        block = Block()
    for linear in block.linears.values():
        linear.weight = torch.nn.Parameter(lowering.tensor(*linear.weight.shape))
    lowering.compile(block, lowering.tensor(1, DEMO_TOKENS, DEMO_WIDTH), options=UNTIMED_FUSION)
    offline = [[kernel.name for kernel in kernels] for kernels in block_kernels(Gpu()).values()]
    timed = [[name for name in names if name.startswith("cutlass_plugin_")] for names in lowering.autotuned]
    assert sorted(timed) == sorted(offline)
