"""Eager `cutlass_backend.linear`."""

import pytest
import torch
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning
from cutlass_backend.eager import matmul
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.tuning import on_demand, timer
from tests.gpu.checks import assert_rounded_once, check, poisoned, randn


@pytest.mark.parametrize(("activation", "function"), [(None, lambda y: y), ("gelu", functional.gelu)])
def test_batches_of_any_rank(activation, function):
    w, bias = randn(384, 256), randn(384)
    for x in (randn(256), randn(3, 100, 256)):
        check(
            lambda *inputs: cutlass_backend.linear(*inputs, activation),
            lambda *inputs: function(functional.linear(*inputs)),
            *(x, w, bias),
        )


def test_gradients_under_autocast():
    inputs = [randn(*size).float().requires_grad_() for size in ((200, 256), (384, 256), (384,))]
    grad = randn(200, 384)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            out = cutlass_backend.linear(*inputs)
        return torch.autograd.grad(out, inputs, grad)

    step()
    grads, ours = poisoned(step)
    assert len(ours) == 3
    exact = [x.detach().double().requires_grad_() for x in inputs]
    for found, expected in zip(
        grads, torch.autograd.grad(functional.linear(*exact), exact, grad.double()), strict=True
    ):
        assert_rounded_once(found.bfloat16(), expected)


def test_a_remembered_shape_is_not_timed_again_and_can_be_captured(monkeypatch):
    x, w = randn(24, 512), randn(640, 512)
    cutlass_backend.linear(x, w)
    matmul._prepare.cache_clear()
    on_demand._launch.cache_clear()
    monkeypatch.delattr(timer, "race")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cutlass_backend.linear(x, w)
    x.normal_()
    assert len(our_launches(graph.replay)[1]) == 1
    assert_rounded_once(out, x.double() @ w.double().T)


def test_nothing_is_tuned_during_capture(empty_cache):
    x, w = randn(40, 72), randn(56, 72)
    expected = functional.linear(x, w)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(CutlassBackendWarning, match="first seen during CUDA graph capture"), torch.cuda.graph(graph):
        out = cutlass_backend.linear(x, w)
    graph.replay()
    assert torch.equal(out, expected)
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("m", "k", "dtype", "reason"),
    [(8, 30, torch.bfloat16, "has strides"), (8, 32, torch.float32, "bf16 or fp16"), (8, 0, torch.float16, "is empty")],
)
def test_what_we_cannot_run_goes_to_torch_with_a_warning(m, k, dtype, reason):
    inputs = randn(m, k, dtype=dtype), randn(16, k, dtype=dtype), randn(16, dtype=dtype)
    with pytest.warns(CutlassBackendWarning, match=reason):
        assert torch.equal(cutlass_backend.linear(*inputs), functional.linear(*inputs))
