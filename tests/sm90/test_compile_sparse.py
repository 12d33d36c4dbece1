"""torch.compile with 2:4 weights, end to end. Each test compiles once."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import cutlass_backend
from cutlass_backend.ops import sparse_mm
from cutlass_backend.runtime.compressed import to_dense
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.spec import GemmSpec, Problem
from tests.gpu.checks import (
    ALONE,
    assert_close_in_norm,
    assert_rounded_once,
    ours_alone,
    poisoned,
    randn,
    timed_rows,
    with_recorded_tables,
)

pytestmark = pytest.mark.usefixtures("fresh_inductor")
N, K = 384, 512


def project(x, b, metadata, bias):
    return sparse_mm(x, b, metadata, bias)


def weight(n, k, dtype="bf16"):
    """The values and the metadata."""
    _, b, metadata = RandomOperands(GemmSpec(dtype, sparse=True), torch.device("cuda"))(Problem(1, n, k))
    return b.detach(), metadata


def checked_kernel(compiled, x, b, metadata, bias):
    """Compiles, then checks a second run against float64. Returns the name of the one kernel of ours in it."""
    compiled(x, b, metadata, bias)
    out, (name,) = poisoned(lambda: compiled(x, b, metadata, bias))
    exact = x.double() @ to_dense(x.shape[1], b, metadata).double()
    assert_rounded_once(out, exact if bias is None else exact + bias)
    assert out.is_contiguous()
    return name


def pruned_model(k, n):
    """Two layers with 2:4 values in dense weights, and their function in float64."""
    model = nn.Sequential(nn.Linear(k, N), nn.ReLU(), nn.Linear(N, n)).to("cuda", torch.bfloat16).requires_grad_(False)
    for layer in model[::2]:
        groups = layer.weight.view(-1, 4)
        groups.mul_(torch.rand(groups.shape, device="cuda").argsort(1) < 2)
    first, second = ((layer.weight.double(), layer.bias.double()) for layer in model[::2])
    return model, lambda x: linear(linear(x.double(), *first).relu(), *second)


@with_recorded_tables()
def test_the_bias_is_fused_and_our_kernels_are_the_rows(capfd):
    name = checked_kernel(ours_alone(project), randn(48, 448), *weight(256, 448), randn(256))
    timed = timed_rows(capfd, "sparse_mm")
    assert name in timed
    assert all(row.startswith("cutlass_plugin_sm90_sparse_bf16_rc_") and row.endswith("_bias") for row in timed)


def test_odd_sizes_whose_activations_are_copied():
    x = randn(5, 250, dtype=torch.float16)
    assert "_sparse_fp16_" in checked_kernel(ours_alone(project), x, *weight(101, 250, "fp16"), None)


def test_symbolic_m_runs_without_recompiling(capfd):
    x, operands = randn(128, K), (*weight(N, K), randn(N))
    torch._dynamo.mark_dynamic(x, 0, min=2, max=128)
    compiled = ours_alone(project)
    names = [checked_kernel(compiled, x, *operands)]
    with torch.compiler.set_stance("fail_on_recompile"):
        names += [checked_kernel(compiled, randn(m, K), *operands) for m in (2, 17, 100)]
    assert all("_sparse_" in name for name in names)
    assert ["_by_m_" in row for row in timed_rows(capfd, "sparse_mm")] == [True]


@torch.no_grad()
def test_a_sparsified_model_with_cuda_graphs():
    model, exact = pruned_model(448, 100)
    cutlass_backend.sparsify_(model)
    compiled = torch.compile(model, options=ALONE | {"triton.cudagraphs": True}, fullgraph=True)
    compiled(randn(2, 4, 448))
    for x in [randn(2, 4, 448) for _ in range(3)]:
        compiled(x)
        out, ours = poisoned(lambda x=x: compiled(x))
        assert ["_sparse_" in name for name in ours] == [True, True]
        assert_close_in_norm(out, exact(x))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.skipif(not torch.backends.cusparselt.is_available(), reason="this torch has no cuSPARSELt")
@pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")
@torch.no_grad()
def test_an_unconverted_cusparselt_layer_runs_beside_our_dense_kernel():
    model, exact = pruned_model(K, 128)
    compressed = torch.sparse.SparseSemiStructuredTensorCUSPARSELT.from_dense(model[0].weight.detach())
    model[0].weight = nn.Parameter(compressed, requires_grad=False)
    compiled, x = ours_alone(model), randn(64, K)
    compiled(x)
    out, (name,) = poisoned(lambda: compiled(x))
    assert "_dense_" in name
    assert_close_in_norm(out, exact(x))
