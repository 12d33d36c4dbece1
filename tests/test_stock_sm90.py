"""What the stock sm90 kernels take and which are proposed, without building any."""

import json
from dataclasses import replace

import pytest

from cutlass_backend import Epilogue, GemmSpec, Kernel, WeightFormat
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.kernels import StockSm90Config as Config
from cutlass_backend.kernels import registry
from cutlass_backend.kernels.kernel import kernel_named
from cutlass_backend.spec import DType, Family, Gpu, Problem
from cutlass_backend.spec.epilogue import linear_epilogue
from tests.stock_sm90_kernels import STOCK_SM90_KERNELS

DENSE = GemmSpec("bf16")
BIAS = linear_epilogue(DType.BF16, DType.BF16)
INT8 = GemmSpec("bf16", weights=WeightFormat("int8", scale_dtype="fp32"), epilogue=BIAS)
FP8 = GemmSpec("fp16", operands="fp8")
SPARSE = GemmSpec("bf16", sparse=True)
RESIDUALS = GemmSpec("bf16", epilogue=sum((Epilogue.input(i, "full", "fp32") for i in range(3)), Epilogue.acc()))
CUBE = Problem(4096, 4096, 4096)


def _proposed(spec, problem, count=3):
    return registry.candidates(spec, problem, Gpu(), count, family=Family.STOCK)


@pytest.mark.parametrize(
    ("spec", "problem", "reason"),
    [
        (GemmSpec("fp32"), CUBE, "bf16 or fp16"),
        (GemmSpec("bf16", alignment=8), CUBE, "16 bytes"),
        (GemmSpec("bf16", sparse=True, semi_structured=True), CUBE, "for sm80"),
        (GemmSpec("bf16", operands="int8"), CUBE, "not int8"),
        (GemmSpec("bf16", operands="fp8", b_layout="row"), CUBE, "along K"),
        (GemmSpec("bf16", sparse=True, a_layout="column"), CUBE, "along K"),
        (GemmSpec("bf16", weights=WeightFormat("int8"), a_layout="column"), CUBE, "along K"),
        (GemmSpec("bf16", weights=WeightFormat("int4")), CUBE, "not int4"),
        (GemmSpec("bf16", weights=WeightFormat("int8", scale_dtype="bf16", group_size=64)), CUBE, "each channel"),
        (DENSE, Problem(64, 100, 64), "N is 100.* of 8"),
        (DENSE, Problem(64, 64, 100), "K is 100.* of 8"),
        (INT8, Problem(64, 64, 72), "K is 72.* of 16"),
        (FP8, Problem(64, 64, 72), "K is 72.* of 16"),
        (GemmSpec("bf16", weights=WeightFormat("int8"), b_layout="row"), CUBE, "along K"),
    ],
)
def test_refuses_an_op_with_the_reason(spec, problem, reason):
    with pytest.raises(UnsupportedError, match=reason):
        _proposed(spec, problem)


@pytest.mark.parametrize(
    ("spec", "config", "reason"),
    [
        (DENSE, Config(128, 100, 64), "not one of CUTLASS's"),
        (FP8, Config(128, 128, 64), "not one of CUTLASS's"),
        (DENSE, Config(128, 128, 64, cluster_m=2, cluster_n=2), "two CTAs"),
        (DENSE, Config(128, 128, 256), "two stages"),
        (RESIDUALS, Config(128, 128, 64), "two stages"),
        (DENSE, Config(128, 256, 64, pingpong=True), "spill"),
        (FP8, Config(128, 256, 128), "spill"),
        (INT8, Config(256, 128, 128, swap=True), "spill"),
        (FP8, Config(128, 64, 256), "fast_accumulation"),
        (INT8, Config(128, 128, 64), "needs swap"),
        (SPARSE, Config(128, 128, 64, swap=True), "metadata"),
    ],
)
def test_refuses_a_config_before_compiling_it(spec, config, reason):
    with pytest.raises(UnsupportedError, match=reason):
        registry.render(Kernel(spec, config))
    assert not Kernel(spec, config).can_run(CUBE, Gpu())


@pytest.mark.parametrize("change", [{"tile_m": 64}, {"pingpong": True}, {"cluster_m": 2}])
def test_a_config_must_have_a_schedule(change):
    with pytest.raises(SpecError, match="pingpong"):
        replace(Config(128, 128, 64, stream_k=True), **change)


@pytest.mark.parametrize("spec", [DENSE, INT8, FP8, SPARSE, RESIDUALS])
@pytest.mark.parametrize("problem", [Problem(1, 8, 16), Problem(77, 1000, 4112), Problem(100_001, 64, 64)], ids=str)
def test_proposes_distinct_kernels_that_render(spec, problem):
    kernels = _proposed(spec, problem)
    assert len(set(kernels)) == 3
    for kernel in kernels:
        assert f"{kernel.name}(const __grid_constant__" in registry.render(kernel).source


@pytest.mark.parametrize(
    ("spec", "problem", "winner"),
    [
        (DENSE, Problem(16, 6144, 4096), "64x16x256_pingpong_swap"),
        (DENSE, Problem(16, 1024, 14336), "128x16x256_streamk_swap"),
        (DENSE, CUBE, "128x256x64_c2x1"),
        (
            GemmSpec("bf16", epilogue=BIAS.apply("gelu")),
            Problem(8192, 3072, 768),
            "128x128x64_c1x2_pingpong",
        ),
        (SPARSE, CUBE, "256x128x128_c1x2_swap"),
    ],
)
def test_the_usual_winners_come_early(spec, problem, winner):
    assert f"stock_{winner}" in [str(kernel.config) for kernel in _proposed(spec, problem, 2)]


def test_scales_are_the_epilogues_first_input():
    source = registry.render(Kernel(INT8, Config(128, 128, 64, swap=True))).source
    assert "pointwise::add(pointwise::mul(acc, in0), in1)" in source
    assert "2, sm90::RowInput<Output, float>, sm90::RowInput<Output, cutlass::bfloat16_t>>" in source


@pytest.mark.parametrize("spec", [DENSE, INT8, FP8, SPARSE])
def test_names_spell_kernels_out(spec):
    kernels = _proposed(spec, Problem(200, 1024, 8192), 20)
    assert [kernel_named(kernel.name) for kernel in kernels] == kernels


@pytest.mark.parametrize("kernel", STOCK_SM90_KERNELS, ids=lambda kernel: kernel.name)
def test_listed_kernels_are_valid_and_survive_json(kernel):
    assert kernel.can_run(CUBE, Gpu())
    assert Kernel.from_json(json.loads(json.dumps(kernel.to_json()))) == kernel
