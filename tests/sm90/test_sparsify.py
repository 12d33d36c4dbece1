"""2:4 models on our kernels. Most tests share one shape, dtype and range of M, and so their builds."""

import pytest
import torch
from torch.nn import functional
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT, SparseSemiStructuredTensorCUTLASS

import cutlass_backend
from cutlass_backend.errors import WeightError
from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import assert_rounded_once, poisoned, randn
from tests.weights import layer_of, sparse_layer, two_of_four

M, N, K = 48, 256, 448
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")


@pytest.fixture
def dense():
    return two_of_four(N, K, torch.bfloat16, "cuda")


def exact(x, dense, bias):
    return functional.linear(x.double(), dense.double(), bias.double())


def check_launch(run, x, expected):
    run(x)
    out, ours = poisoned(lambda: run(x))
    assert len(ours) == 1 and "sparse" in ours[0]
    assert_rounded_once(out, expected)


def test_a_masked_weight_with_a_bias_matches_dense(dense):
    assert (dense.signbit() & (dense == 0)).any()
    layer, x = sparse_layer(dense), randn(M, K)
    assert torch.equal(layer.weight.to_dense(), dense)
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        check_launch(run, x, exact(x, dense, layer.bias))


def test_three_non_zeros_are_refused_unless_pruned(dense):
    dense[200, 20:24] = torch.tensor([1, 0, -3, 2])
    model = torch.nn.ModuleDict({"up": layer_of(dense)})
    with pytest.raises(WeightError, match=r"layer 'up': .*row 200 .*column 20"):
        cutlass_backend.sparsify_(model)
    assert model.up.weight.data_ptr() == dense.data_ptr()
    cutlass_backend.sparsify_(model, prune=True)
    dense[200, 20] = 0
    assert torch.equal(model.up.weight.to_dense(), dense)


@pytest.mark.parametrize("kind", [SparseSemiStructuredTensorCUTLASS, SparseSemiStructuredTensorCUSPARSELT])
def test_torchs_sparse_tensors_are_converted_exactly(dense, kind):
    dense = dense + 0  # torch's compressors may take -0.0 for a value
    layer, x = sparse_layer(kind.from_dense(dense)), randn(M, K)
    assert torch.equal(layer.weight.to_dense(), dense)
    check_launch(layer, x, exact(x, dense, layer.bias))


def test_linear_fuses_an_activation_at_an_awkward_shape():
    dense, x = two_of_four(203, 333, torch.float16, "cuda"), randn(3, 333, dtype=torch.float16)
    layer = sparse_layer(dense)
    expected = exact(x, dense, layer.bias).relu()
    check_launch(lambda x: cutlass_backend.linear(x, layer.weight, layer.bias, "relu"), x, expected)


def test_an_fp32_layer_from_the_cpu_runs_under_autocast(dense):
    layer, x = sparse_layer(dense.cpu()).to("cuda", torch.float32), randn(M, K).float().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        check_launch(layer, x, exact(x, dense, layer.bias))
        out = layer(x)
    (found,) = torch.autograd.grad(out, x, torch.eye(M, N, dtype=out.dtype, device="cuda"))
    assert torch.equal(found, dense[:M].float())


def test_a_cuda_graph_sees_loaded_weights(dense):
    layer, x = sparse_layer(randn(N, K), prune=True), randn(M, K)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    layer.load_state_dict(sparse_layer(dense.cpu()).state_dict())
    assert len(our_launches(graph.replay)[1]) == 1
    assert_rounded_once(out, exact(x, dense, layer.bias))
