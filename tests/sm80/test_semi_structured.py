"""Torch's CUTLASS-layout sparse tensor, as it is. Torch's own kernel runs only on compute capability 8.x."""

import pytest
import torch
from torch.nn import functional
from torch.sparse import SparseSemiStructuredTensorCUTLASS

import cutlass_backend
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.fallback import has_sparse_kernel
from cutlass_backend.spec import Family
from cutlass_backend.spec.formats import semi_structured_shape
from tests.gpu.checks import ALONE, assert_close_in_norm, assert_rounded_once, ours_alone, poisoned, randn, timed_rows
from tests.gpu.layers import K, M, N
from tests.gpu.suite import use_only
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.weights import layer_of, two_of_four

pytestmark = [pytest.mark.nvcc, pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")]
OURS = "cutlass_plugin_sm80_sparse_semi_bf16_rc_stock_"


@pytest.fixture(autouse=True)
def _few_builds_and_no_gradients(monkeypatch, fresh_inductor):
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    use_only(Family.STOCK, monkeypatch)
    with torch.no_grad():
        yield


@pytest.fixture
def dense():
    return two_of_four(N, K, torch.bfloat16, "cuda") + 0  # torch's compressor may take -0.0 for a value


def sparse_layer(dense, bias=True):
    return layer_of(SparseSemiStructuredTensorCUTLASS.from_dense(dense), bias)


def exact(x, dense, bias):
    return functional.linear(x.double(), dense.double(), None if bias is None else bias.double())


def check_launch(run, x, expected):
    run(x)
    out, (name,) = poisoned(lambda: run(x))
    assert name.startswith(OURS)
    assert_rounded_once(out, expected)
    return name


@pytest.mark.parametrize(
    "kernel", [x for x in STOCK_SM80_KERNELS if x.spec.semi_structured and not x.spec.epilogue.inputs], ids=["plain"]
)
def test_every_value_that_torch_compressed_is_in_its_place(dense, kernel):
    weight = SparseSemiStructuredTensorCUTLASS.from_dense(dense)
    operands = weight.packed.t(), weight.meta.view(torch.uint8).view(semi_structured_shape(N, K))
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, torch.eye(K).to(dense), *operands))
    assert ours == [kernel.name]
    assert torch.equal(out, dense.T)


@pytest.mark.parametrize(("rows", "has_bias"), [((M,), True), ((1,), True), ((3, 7), False)])
def test_a_layer_compiles_to_our_kernel(dense, rows, has_bias):
    layer, x = sparse_layer(dense, has_bias), randn(*rows, K)
    assert check_launch(ours_alone(layer), x, exact(x, dense, layer.bias)).endswith("_bias") == has_bias


def test_alpha_and_beta(dense):
    weight, x, bias = SparseSemiStructuredTensorCUTLASS.from_dense(dense), randn(M, K), randn(N)
    values, meta = weight.packed, weight.meta
    compiled = ours_alone(lambda x: torch._sparse_semi_structured_addmm(bias, values, meta, x.t(), alpha=0.5, beta=-3))
    check_launch(compiled, x, exact(x, dense / 2, -3 * bias.double()).T)
    assert compiled(x).is_contiguous()


def test_symbolic_m(dense):
    layer, x = sparse_layer(dense), randn(M, K)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    compiled = ours_alone(layer)
    check_launch(compiled, x, exact(x, dense, layer.bias))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (randn(16, K), randn(1000, K)):  # torch itself guards on whether it pads M
            check_launch(compiled, x, exact(x, dense, layer.bias))


def test_torchs_kernel_competes_only_where_it_runs(dense, capfd):
    layer, x = sparse_layer(dense), randn(13, K)
    compiled = torch.compile(layer, options=ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"})
    assert_close_in_norm(compiled(x), exact(x, dense, layer.bias))
    timed = timed_rows(capfd, "sparse_mm")
    assert any(name.startswith(OURS) for name in timed)
    assert ("sparse_semi_structured_mm" in timed) == has_sparse_kernel(x.device)
