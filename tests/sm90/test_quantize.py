"""Quantised models on our kernels. Most tests share one format and one range of M, and so their builds."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning, quantize_
from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import poisoned, randn
from tests.weights import stack

N, K = 384, 512


def quantized(weights="int4", group_size=None, n=N, k=K, dtype=torch.bfloat16):
    layer = nn.Linear(k, n, dtype=dtype, device="cuda").requires_grad_(False)
    quantize_(layer, weights, group_size)
    return layer


def exact(layer, x):
    return functional.linear(x.double(), layer.weight.dequantize(torch.float64), layer.bias.double())


def assert_matches(out, expected):
    """Allows for one rounding of each weight, and one of the result."""
    eps = torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.double(), expected, rtol=eps, atol=2 * eps * expected.abs().mean().item())


def check_launch(run, x, expected):
    run(x)
    out, ours = poisoned(lambda: run(x))
    assert len(ours) == 1
    assert_matches(out, expected)
    return ours[0]


@pytest.mark.parametrize(
    ("weights", "dtype", "m"),
    [
        ("int4", torch.bfloat16, 1),
        ("int4", torch.bfloat16, 150),
        ("int8", torch.float16, 4),
        ("fp8", torch.bfloat16, 4),
    ],
)
def test_each_format_runs_on_its_kernel(weights, dtype, m):
    layer, x = quantized(weights, dtype=dtype), randn(2, m, K, dtype=dtype)
    assert weights in check_launch(layer, x, exact(layer, x))


def test_a_shard_with_an_awkward_shape():
    layer, x = quantized("int4", 64, n=1003, k=10944), randn(5, 10944)
    check_launch(layer, x, exact(layer, x))


def test_linear_takes_a_packed_weight_and_misaligned_activations():
    layer, x = quantized(), randn(1 + 3 * K)[1:].view(3, K)
    check_launch(lambda x: cutlass_backend.linear(x, layer.weight, layer.bias), x, exact(layer, x))


def test_one_compiled_graph_serves_each_batch(fresh_inductor):
    layer = quantized()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (randn(3, K), randn(300, K)):
            check_launch(compiled, x, exact(layer, x))


def test_a_cuda_graph_sees_new_inputs_and_loaded_weights():
    layer, x = quantized(), randn(4, K)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    layer.load_state_dict(quantized().state_dict())
    assert len(our_launches(graph.replay)[1]) == 1
    assert_matches(out, exact(layer, x))


def test_a_model_moves_to_the_cpu_and_back():
    layer, x = quantized(), randn(4, K)
    moved = copy.deepcopy(layer).cpu()
    assert all(part.is_cpu for part in moved.weight.parts.values())
    assert_matches(moved(x.cpu()), exact(layer, x).cpu())
    check_launch(moved.cuda(), x, exact(layer, x))


def test_fp32_runs_on_our_kernel_only_under_autocast():
    layer, x = quantized().float(), randn(4, K).float().requires_grad_()
    with pytest.warns(CutlassBackendWarning, match="need bf16 or fp16"):
        torch.testing.assert_close(layer(x), exact(layer, x).float(), rtol=1e-4, atol=1e-4)
    with torch.autocast("cuda", torch.bfloat16):
        check_launch(layer, x, exact(layer, x))
        out = layer(x)
    grad = randn(4, N)
    (found,) = torch.autograd.grad(out, x, grad)
    assert_matches(found.bfloat16(), grad.double() @ layer.weight.dequantize(torch.float64))


@pytest.mark.parametrize(("weights", "ratio"), [("int4", 0.27), ("int8", 0.51), ("fp8", 0.51)])
def test_conversion_frees_each_layer_as_it_goes(weights, ratio):
    def requested(when):
        """Unlike `memory_allocated`, this leaves out what the allocator adds when it reuses a larger block."""
        return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]

    model, layer_bytes = stack(12, 2048, "cuda"), 2 * 2048 * 2048
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start = requested("current")
    quantize_(model, weights)
    assert requested("peak") - start < 2 * layer_bytes
    assert start - requested("current") >= (1 - ratio) * 12 * layer_bytes
