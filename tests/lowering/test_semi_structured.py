"""Graphs that hold torch's CUTLASS-layout sparse tensor, on sm80."""

import logging
import re

import pytest
import torch
from torch.nn.functional import linear
from torch.sparse import SparseSemiStructuredTensorCUTLASS
from torch.sparse._semi_structured_conversions import (
    sparse_semi_structured_from_dense_cutlass,
    sparse_semi_structured_to_dense_cutlass,
)

from cutlass_backend import CutlassBackendWarning, Epilogue, GemmSpec
from cutlass_backend.runtime import evaluation, fallback, reference
from cutlass_backend.spec import Arch, Gpu
from cutlass_backend.spec.formats import semi_structured_shape
from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_mixed import WITH_ATEN, launches
from tests.lowering.test_selection import ALONE, with_the_fx_cache
from tests.lowering.test_sm80 import lose_nvcc
from tests.lowering.test_sparse import K, N, torchs_weight
from tests.weights import two_of_four

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")
BF16, BIAS = torch.bfloat16, Epilogue.input(0, "row", "bf16")


def semi(epilogue):
    return GemmSpec("bf16", sparse=True, semi_structured=True, epilogue=epilogue)


def layer(x, weight, bias=None):
    return linear(x, weight, bias)


@pytest.fixture
def forced(lowering, monkeypatch):
    """An H100 that is asked for sm80 kernels, and for stock ones."""
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    monkeypatch.setenv("CUTLASS_BACKEND_ARCH", "sm80")
    return lowering


def calls_torchs_kernel(code):
    return bool(re.search(r"= [\w.]*_sparse_semi_structured_[\w.]*\(", code))


def inputs_of(lowering, m):
    return lowering.tensor(m, K), torchs_weight(lowering, SparseSemiStructuredTensorCUTLASS), lowering.tensor(N)


@pytest.mark.parametrize(("n", "k"), [(32, 64), (96, 320)])
def test_metadata_is_read_as_torch_writes_it(n, k):
    dense = two_of_four(n, k, BF16) + 0
    values, meta = sparse_semi_structured_from_dense_cutlass(dense)
    metadata = meta.view(torch.uint8).view(semi_structured_shape(n, k))
    assert torch.equal(evaluation.dense_weight(semi(Epilogue.acc()), k, values.t(), metadata, dtype=BF16), dense.t())


@pytest.mark.parametrize("m", [1, 13, 16])
def test_nothing_is_padded_or_transposed_between_two_layers(forced, m):
    def two_layers(x, sparse, bias, dense):
        return linear(linear(x, sparse, bias), dense)

    forced.compile(two_layers, *inputs_of(forced, m), forced.tensor(64, N), options=UNTIMED_FUSION)
    assert {plan.spec for plan in forced.plans} == {semi(Epilogue.acc() + BIAS), GemmSpec("bf16")}
    assert launches(forced) == ["cutlass_plugin_"] * 2


@pytest.mark.parametrize(
    ("major", "options", "competes"), [(8, WITH_ATEN, True), (8, {}, False), (9, WITH_ATEN, False)]
)
def test_torchs_kernel_competes_where_it_is_listed_and_runs(forced, capsys, major, options, competes):
    forced.card.major, forced.winner = major, "sparse_semi_structured_mm"
    code = forced.compile(layer, *inputs_of(forced, 13), options=UNTIMED_FUSION | options)
    assert calls_torchs_kernel(code) == competes
    assert bool(forced.plans) != competes
    assert re.search(
        r"AUTOTUNE sparse_mm\((?s:.*)  cutlass_plugin_sm80_sparse_semi_bf16_rc_stock_", capsys.readouterr().err
    )


@pytest.mark.parametrize("m", [64, 61])
def test_symbolic_m(forced, empty_cache, m):
    x, *rest = inputs_of(forced, m)
    forced.compile(layer, x, *rest, options=UNTIMED_FUSION | WITH_ATEN, dynamic=True)
    (plan,) = forced.plans
    assert plan.spec == semi(Epilogue.acc() + BIAS)
    assert all(kernel for _, kernel in plan.ranges)


@pytest.mark.parametrize(
    ("dtype", "meta_dtype", "n", "is_k_major", "reason"),
    [
        (torch.float32, torch.int16, N, True, "take bf16 or fp16"),
        (torch.int8, torch.int32, N, True, "no kernels for torch.int8"),
        (BF16, torch.int32, N, True, "metadata is not"),
        (BF16, torch.int16, 48, True, "multiples of 32"),
        (BF16, torch.int16, N, False, "not contiguous along K"),
    ],
)
def test_what_is_declined_says_why_and_stays_torchs(forced, caplog, dtype, meta_dtype, n, is_k_major, reason):
    caplog.set_level(logging.INFO, "cutlass_backend")
    weight = forced.tensor(n, K // 2, dtype=dtype), forced.tensor(n, K // 16, dtype=meta_dtype)
    dense = forced.tensor(K, 16, dtype=dtype, stride=(1, K) if is_k_major else (16, 1))
    code = forced.compile(lambda *inputs: torch._sparse_semi_structured_mm(*inputs), *weight, dense, options=ALONE)
    assert calls_torchs_kernel(code)
    assert not forced.plans
    assert re.search(f"declined _sparse_semi_structured_mm.*{reason}", caplog.text)


def test_without_stock_kernels_it_stays_torchs_and_the_reason_names_the_setting(lowering, caplog):
    caplog.set_level(logging.INFO, "cutlass_backend")
    lowering.card.major = 8
    assert calls_torchs_kernel(lowering.compile(layer, *inputs_of(lowering, 16), options=ALONE))
    assert re.search("declined _sparse_semi_structured_addmm.*CUTLASS_BACKEND_STOCK=1 builds those", caplog.text)


def test_a_graph_that_lacked_nvcc_is_not_cached(forced, monkeypatch):
    # More than one row would bring a transposing Triton kernel, which needs a GPU to load.
    inputs = forced.tensor(N, K // 2), forced.tensor(N, K // 16, dtype=torch.int16), forced.tensor(1, K)
    compile_expecting = with_the_fx_cache(
        forced, monkeypatch, lambda values, meta, x: torch._sparse_semi_structured_mm(values, meta, x.T), inputs
    )
    with monkeypatch.context() as bare, pytest.warns(CutlassBackendWarning, match="nvcc was not found"):
        lose_nvcc(bare)
        assert compile_expecting("aten") == "miss"
    assert [compile_expecting("ours") for _ in range(2)] == ["miss", "hit"]


@pytest.fixture
def a100(cpu, monkeypatch):
    """The CPU, with stand-ins for torch's kernels."""

    def addmm(bias, values, meta, dense, alpha=1, beta=1, out_dtype=None):
        assert dense.shape[1] % 8 == 0
        product = sparse_semi_structured_to_dense_cutlass(values, meta).double() @ dense.double()
        return (alpha * product + beta * bias[:, None]).to(dense.dtype)

    cpu.gpu = Gpu.typical(Arch.SM80)
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    monkeypatch.setattr(fallback, "has_sparse_kernel", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_sparse_semi_structured_addmm", addmm, "CPU")
        library.impl("_sparse_semi_structured_mm", lambda *inputs, **_: addmm(torch.zeros(1), *inputs), "CPU")
        yield cpu


def compressed():
    return sparse_semi_structured_from_dense_cutlass(two_of_four(N, K, BF16) + 0)


@pytest.mark.parametrize("winner", ["cutlass_plugin_", "sparse_semi_structured_mm"])
@torch.no_grad()
def test_values_and_strides_are_eagers(a100, winner):
    a100.winner = winner
    weight = SparseSemiStructuredTensorCUTLASS(torch.Size([N, K]), *compressed(), None, None, None)
    inputs = torch.randn(13, K, dtype=BF16), weight, torch.randn(N, dtype=BF16)
    compiled = torch.compile(layer, options=ALONE | WITH_ATEN, fullgraph=True)
    compiled(*inputs)
    out, specs = a100.specs_in(lambda: compiled(*inputs))
    assert specs == ([semi(Epilogue.acc() + BIAS)] if winner == "cutlass_plugin_" else [])
    assert "sparse_semi_structured_mm" in a100.timed
    assert_like_eager(out, layer(*inputs))
    assert out.stride() == layer(*inputs).stride()


def test_alpha_beta_and_a_view_of_the_results_memory(a100):
    def addmm(bias, values, meta, x):
        out = torch._sparse_semi_structured_addmm(bias, values, meta, x.t(), alpha=0.5, beta=-8)
        return out.as_strided((40, 3), (5, 1)) * 2

    inputs = torch.randn(N, dtype=BF16), *compressed(), torch.randn(16, K, dtype=BF16)
    assert run(a100, addmm, inputs) == [semi(Epilogue.acc() * 0.5 + BIAS * -8)]


def test_torchs_kernel_stands_in_for_a_range_of_m(a100):
    (values, meta), x, out = compressed(), torch.randn(13, K, dtype=BF16), torch.empty(13, N, dtype=BF16)
    operands = x, values.t(), meta.view(torch.uint8).view(semi_structured_shape(N, K)), torch.randn(1, N, dtype=BF16)
    spec = semi(Epilogue.acc() * 0.5 + BIAS * -8)
    fallback.run(spec, *operands, out=out)
    reference.Reference(spec, *operands).check("torch's kernel", out)


@pytest.mark.parametrize("winner", ["cutlass_plugin_", "sparse_semi_structured_mm"])
def test_an_epilogue_is_fused_and_keeps_eagers_strides(a100, winner):
    def transposed(values, meta, x, scales):
        return (torch._sparse_semi_structured_mm(values, meta, x.t()) * scales[:, None]).relu()

    a100.winner = winner
    inputs = *compressed(), torch.randn(16, K, dtype=BF16), torch.randn(N, dtype=BF16)
    specs = run(a100, transposed, inputs, ALONE | WITH_ATEN)
    assert specs == [semi((Epilogue.acc().apply("to_bf16") * BIAS).apply("relu"))] * (winner == "cutlass_plugin_")
    assert torch.compile(transposed, options=ALONE | WITH_ATEN)(*inputs).stride() == transposed(*inputs).stride()
