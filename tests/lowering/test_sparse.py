"""2:4 weights: which choices they get, and what the winner leaves in the wrapper."""

import logging
import re
from math import inf

import pytest
import torch
from torch.nn.functional import linear
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT, SparseSemiStructuredTensorCUTLASS

from cutlass_backend import CutlassBackendWarning, Epilogue, GemmSpec, ops
from cutlass_backend.inductor import timing
from cutlass_backend.spec.formats import kept_values, metadata_shape
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_mixed import SINGLE_ROWS_REDUCE, WITH_ATEN, WITHOUT_US, launches
from tests.lowering.test_selection import ALL_THREE, ALONE

N, K = 192, 256
WITH_BIAS = GemmSpec("bf16", sparse=True, epilogue=Epilogue.acc() + Epilogue.input(0, "row", "bf16"))
THE_OP = "torch.ops.cutlass_backend.gemm"


def sparse_mm(x, b, metadata, bias=None):
    return ops.sparse_mm(x, b, metadata, bias)


def weight(lowering, n=N, k=K, dtype=torch.bfloat16):
    """The values, the metadata and a bias."""
    kept = kept_values(k)
    b = lowering.tensor(kept, n, dtype=dtype, stride=(1, kept + -kept % 8))
    return b, lowering.tensor(*metadata_shape(n, k), dtype=torch.uint8), lowering.tensor(n, dtype=dtype)


@pytest.mark.parametrize("m", [1, 16, 1000])
def test_only_our_kernels_are_timed_and_the_bias_is_fused(lowering, capsys, m):
    lowering.winner = "decompress_mm|triton"
    lowering.compile(sparse_mm, lowering.tensor(m, K), *weight(lowering), options=ALL_THREE | SINGLE_ROWS_REDUCE)
    assert [plan.spec for plan in lowering.plans] == [WITH_BIAS]
    assert launches(lowering) == ["cutlass_plugin_"]
    table = capsys.readouterr().err.partition("AUTOTUNE sparse_mm(")[2]
    names = re.findall(r"^  (\w+) ", table, re.MULTILINE)
    assert len(set(names)) > 1
    assert all(re.fullmatch(r"cutlass_plugin_sm90_sparse_bf16_rc_\w+_bias", name) for name in names)


def test_an_odd_n_gives_a_row_major_result_with_no_other_pass(lowering):
    x, (b, metadata, _) = lowering.tensor(5, 72, dtype=torch.float16), weight(lowering, 101, 72, torch.float16)
    code = lowering.compile(sparse_mm, x, b, metadata, options=UNTIMED_FUSION | {"shape_padding": True})
    assert [plan.spec for plan in lowering.plans] == [GemmSpec("fp16", sparse=True)]
    assert launches(lowering) == ["cutlass_plugin_"]
    assert "empty_strided_cuda((5, 101), (101, 1)" in code


@pytest.mark.parametrize(
    ("size", "k", "activations"),
    [
        ((16, 250), 250, lambda x: x),
        ((16, 250), 250, lambda x: x.relu()),
        ((16, 264), K, lambda x: x[:, 1:257]),
        ((K, 16), K, lambda x: x.T),
    ],
    ids=["odd K", "odd K, computed", "misaligned", "column-major"],
)
def test_unreadable_activations_are_copied(lowering, size, k, activations):
    inputs = lowering.tensor(*size), *weight(lowering, k=k)
    code = lowering.compile(lambda x, *rest: sparse_mm(activations(x), *rest), *inputs, options=UNTIMED_FUSION)
    assert launches(lowering) == ["triton_poi", "cutlass_plugin_"]
    assert f"empty_strided_cuda((16, {k}), (256, 1)" in code


@pytest.mark.parametrize("dynamic", [None, True], ids=["M alone", "every size"])
def test_symbolic_m_gets_one_choice_with_a_winner_for_each_range(lowering, empty_cache, capsys, dynamic):
    x = lowering.tensor(2000, 4096)
    torch._dynamo.mark_dynamic(x, 0)
    lowering.compile(sparse_mm, x, *weight(lowering, 6144, 4096), options=ALL_THREE, dynamic=dynamic)
    (plan,) = lowering.plans
    assert plan.spec == WITH_BIAS
    assert launches(lowering) == ["cutlass_plugin_"]
    assert all(kernel for _, kernel in plan.ranges)
    assert plan.ranges[0].kernel != plan.ranges[-1].kernel
    table = capsys.readouterr().err.partition("AUTOTUNE sparse_mm(")[2]
    assert ["_by_m_" in name for name in re.findall(r"^  (\w+) ", table, re.MULTILINE)] == [True]


def test_deterministic_mode_takes_the_top_ranked_kernel(lowering):
    lowering.compile(sparse_mm, lowering.tensor(16, K), *weight(lowering), options=ALL_THREE | {"deterministic": True})
    assert launches(lowering) == ["cutlass_plugin_"]
    assert not lowering.autotuned


@pytest.mark.parametrize("options", [ALL_THREE, UNTIMED_FUSION], ids=["deferred", "at once"])
def test_the_weight_is_decompressed_when_all_of_ours_fail_and_that_is_not_remembered(lowering, monkeypatch, options):
    inputs = lowering.tensor(16, K), *weight(lowering)
    with monkeypatch.context() as failing, pytest.warns(CutlassBackendWarning, match="decompressed at every call"):
        failing.setattr(timing, "time_all", lambda _gemm, _inputs, choices: dict.fromkeys(choices, inf))
        lowering.compile(sparse_mm, *inputs, options=options)
    assert re.fullmatch(r"extern_kernels\.\w*addmm", launches(lowering)[-1])
    lowering.compile(sparse_mm, *inputs, options=options)
    assert launches(lowering) == ["cutlass_plugin_"]


@pytest.mark.filterwarnings("ignore:.*GEMMs are left to torch")
@pytest.mark.parametrize("reason", ["need sm80 to sm90", "contiguous along K", "b has strides", "is empty"])
def test_what_is_declined_says_why_and_runs_as_an_op(lowering, caplog, reason):
    caplog.set_level(logging.INFO, "cutlass_backend")
    b, *rest = weight(lowering)
    lowering.card.major = 7 if "sm80" in reason else 9
    stride = {"contiguous along K": (N, 1), "b has strides": (1, K // 2 + 2)}.get(reason, b.stride())
    x = lowering.tensor(0 if "empty" in reason else 16, K)
    lowering.compile(sparse_mm, x, lowering.tensor(*b.shape, stride=stride), *rest, options=ALONE)
    assert launches(lowering) == [THE_OP]
    assert re.search(f"declined sparse_mm.*{reason}", caplog.text)


def test_compiles_without_our_backend_run_the_op(lowering):
    inputs = lowering.tensor(16, K), *weight(lowering)
    found = []
    for backends in (WITHOUT_US, WITH_ATEN, WITHOUT_US):
        lowering.compile(sparse_mm, *inputs, options=UNTIMED_FUSION | backends)
        found += launches(lowering)
    assert found == [THE_OP, "cutlass_plugin_", THE_OP]


def torchs_weight(lowering, kind):
    if kind is SparseSemiStructuredTensorCUTLASS:
        parts = lowering.tensor(N, K // 2), lowering.tensor(N, K // 16, dtype=torch.int16)
    else:
        parts = lowering.tensor(N, K * 9 // 16), None
    return kind(torch.Size([N, K]), *parts, None, None, None)


@pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")
@pytest.mark.parametrize("kind", [SparseSemiStructuredTensorCUSPARSELT, SparseSemiStructuredTensorCUTLASS])
@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_torchs_own_sparse_tensors_are_lowered_as_without_us(lowering, kind, m, has_bias):
    def two_layers(x, sparse, bias, dense):
        return linear(linear(x, sparse, bias).contiguous().relu(), dense)

    bias = lowering.tensor(N) if has_bias else None
    inputs = lowering.tensor(m, K), torchs_weight(lowering, kind), bias, lowering.tensor(64, N)
    found = []
    for backends in (WITHOUT_US, ALONE, ALL_THREE):
        code = lowering.compile(two_layers, *inputs, options=UNTIMED_FUSION | SINGLE_ROWS_REDUCE | backends)
        found.append(re.findall(r"= ([\w.]*(?:cslt|semi_structured)[\w.]*)\(", code))
        assert [plan.spec for plan in lowering.plans] == ([] if backends is WITHOUT_US else [GemmSpec("bf16")])
    assert len(found[0]) == 1
    assert found[0] == found[1] == found[2]
