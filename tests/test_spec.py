import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cutlass_backend
from cutlass_backend import Epilogue, GemmSpec, Kernel, LeanConfig, WeightFormat
from cutlass_backend.errors import SpecError
from cutlass_backend.kernels import DecodeConfig, MixedConfig, Plan, Range
from cutlass_backend.spec.functions import ACTIVATIONS, FUNCTIONS, UNARY
from tests.kernels import MIXED_KERNELS, SPARSE_KERNELS

CONFIG = LeanConfig(128, 256, 64, 4, cluster_m=2)
BIAS = Epilogue.input(0, "row", "bf16")
INT8 = WeightFormat("int8")

epilogues = st.recursive(
    st.sampled_from([Epilogue.acc(), BIAS]),
    lambda inner: st.one_of(
        st.builds(Epilogue.apply, inner, st.sampled_from(ACTIVATIONS)),
        st.builds(lambda x, y: x + y, inner, inner),
        st.builds(lambda x, y: x * y, inner, inner | st.floats(0.125, 1e30)),
    ),
    max_leaves=4,
)


def kernel(epilogue):
    return Kernel(GemmSpec("bf16", epilogue=epilogue), CONFIG)


@given(epilogues)
def test_kernels_survive_json(epilogue):
    assert Kernel.from_json(json.loads(json.dumps(kernel(epilogue).to_json()))) == kernel(epilogue)


@given(epilogues, epilogues)
def test_names_tell_kernels_apart(one, other):
    assert kernel(one).name.isidentifier()
    assert (kernel(one).name == kernel(other).name) == (one == other)


def test_quantised_and_sparse_kernels_survive_json():
    for each in MIXED_KERNELS + SPARSE_KERNELS:
        assert Plan.loads(Plan.single(each).dumps()).kernels == [each]


def test_no_two_chains_of_functions_share_a_name():
    """A compiled graph calls its kernels by name."""
    once = [Epilogue.acc().apply(function) for function in UNARY]
    chains = once + [each.apply(function) for each in once for function in UNARY]
    assert len({kernel(chain).name for chain in chains}) == len(chains)


def test_a_gated_decode_kernel_keeps_its_whole_tile():
    gated = GemmSpec("bf16", epilogue=Epilogue.acc() * Epilogue.acc(1))
    assert Kernel(gated, CONFIG).output_tile == (128, 128)
    assert Kernel(gated, DecodeConfig(16, 8, 8, 4)).output_tile == (8, 16)


def test_a_name_spells_out_the_kernel():
    name = kernel((Epilogue.acc() + BIAS).apply("gelu")).name
    assert name == "cutlass_plugin_sm90_dense_bf16_rc_128x256x64_s4_c2x1_bias_gelu"


def test_a_kernel_defines_only_the_functions_that_it_calls():
    source = cutlass_backend.render(kernel((Epilogue.acc() + BIAS).apply("silu")))["kernel.cu"]
    assert [name for name in FUNCTIONS if f"float {name}(" in source] == ["silu", "add"]
    assert FUNCTIONS["silu"].cuda in source


def test_a_version_1_plan_loads():
    spec = '{"dtype": "bf16", "a_layout": "row", "b_layout": "column", "epilogue": ["add", "acc", ["input", 0, "row", "bf16"]]}'  # noqa: E501
    config = '{"tile_m": 128, "tile_n": 256, "tile_k": 64, "stages": 4, "cluster_m": 2, "cluster_n": 1, "split_k": 1, "pingpong": false, "swap": false}'  # noqa: E501
    ranges = f'[[16, null], [64, {{"arch": "sm90", "spec": {spec}, "lean": {config}}}]]'
    expected = kernel(Epilogue.acc() + BIAS)
    plan = Plan.loads(f'{{"version": 1, "spec": {spec}, "ranges": {ranges}}}')
    assert plan == Plan(expected.spec, (Range(16, None), Range(64, expected)))
    assert Plan.loads(plan.dumps()) == plan


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: GemmSpec("int3"), "unknown dtype 'int3'"),
        (lambda: GemmSpec("bf16", a_layout="diagonal"), "expected one of row, column"),
        (lambda: GemmSpec("bf16", epilogue="relu"), "epilogue must be of type Epilogue, not str"),
        (lambda: Kernel(GemmSpec("bf16"), (128, 128, 64, 4)), "config must be of type LeanConfig, not tuple"),
        (lambda: cutlass_backend.render(GemmSpec("bf16")), "kernel must be of type Kernel, not GemmSpec"),
        (lambda: cutlass_backend.candidates("bf16", 8, 8, 8), "spec must be of type GemmSpec, not str"),
        (lambda: GemmSpec("bf16", epilogue=Epilogue.input(1, "row", "bf16")), "numbered from 0"),
        (lambda: GemmSpec("bf16", epilogue=BIAS + Epilogue.input(0, "full", "bf16")), "each with one type"),
        (lambda: Epilogue.acc().apply("swish"), "unknown activation 'swish'"),
        (lambda: Epilogue.acc() * float("nan"), "not finite"),
        (lambda: Epilogue.acc() + "x", "not str"),
        (lambda: Epilogue.from_json(["system", "acc"]), "no function 'system'"),
        (lambda: LeanConfig(96, 128, 64, 4), "tile_m"),
        (lambda: LeanConfig(128, "128", 64, 4), "tile_n must be a positive integer"),
        (lambda: LeanConfig(128, 256, 64, 5), "bytes of shared memory"),
        (lambda: LeanConfig(256, 256, 64, 2), "would spill"),
        (lambda: LeanConfig(64, 64, 64, 4, cluster_m=4, split_k=4), "at most 8"),
        (lambda: LeanConfig(64, 64, 64, 4, pingpong=True, split_k=2), "ping-pong"),
        (lambda: WeightFormat("int4", scale_dtype="bf16", group_size=100), "32, 64, 128 or None"),
        (lambda: WeightFormat("int4", group_size=32), "give a scale_dtype"),
        (lambda: WeightFormat("fp8", scale_dtype="bf16", zeros="point"), "no zeros"),
        (lambda: Kernel(GemmSpec("bf16", weights=INT8), CONFIG), "not for int8 weights"),
        (lambda: Kernel(GemmSpec("bf16", sparse=True), DecodeConfig(16, 8, 8, 2)), "not for sparse weights"),
        (lambda: Kernel(GemmSpec("bf16"), CONFIG, "sm80"), "is for sm90, not sm80"),
        (lambda: MixedConfig(256, 64, 64, 4, weights=INT8), "at most 128"),
        (lambda: GemmSpec("bf16", weights=INT8, sparse=True), "cannot be combined"),
        (lambda: GemmSpec("bf16", sparse=True, fast_accumulation=True), "for 8-bit operands"),
        (lambda: Kernel(GemmSpec("bf16", sparse=True), CONFIG), "not for sparse weights"),
        (lambda: DecodeConfig(16, 8, 5, 2), "warps must be one of"),
        (lambda: Plan.loads('{"version": 2}'), "upgrade"),
        (lambda: Epilogue.acc(2), "accumulator's index must be from 0 to 1"),
        (lambda: Epilogue.acc().apply("min"), "no function 'min' of 1 operands"),
        (lambda: Epilogue.acc().store(0, "bool"), "unknown dtype 'bool'"),
        (lambda: GemmSpec("bf16", epilogue=Epilogue.acc().store(1, "bf16")), "stores must be numbered from 0"),
        (lambda: GemmSpec("bf16", tf32=True), "for dense fp32 operands"),
        (lambda: GemmSpec("bf16", operands="int8", e5m2="a"), 'needs operands="fp8"'),
        (lambda: GemmSpec("bf16", operands="fp8", out_dtype="fp32"), "`dtype` is the result's"),
        (lambda: GemmSpec("fp32", operands="int8", out_dtype="int32", epilogue=BIAS), "no epilogue"),
        (lambda: GemmSpec("bf16", weights=INT8, batched=True), "one dense weight"),
        (lambda: GemmSpec("bf16", parts=(1, 0)), "2 to 3 positive integers"),
        (lambda: GemmSpec("bf16", parts=(1, 1), epilogue=Epilogue.acc(1)), "cannot be gated"),
        (lambda: GemmSpec("bf16", parts=(4096, 1024)).widths(5121), r"proportions \(4, 1\)"),
        (lambda: Kernel(GemmSpec("bf16", operands="fp8"), CONFIG), "not for dense_fp8 weights"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(SpecError, match=cause):
        make()
