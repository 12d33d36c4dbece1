"""Eager `cutlass_backend.linear`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning
from cutlass_backend.autotune import timer
from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import assert_rounded_once, check, poisoned, randn
from tests.gpu.suite import one_kernel_for_each_spec


@pytest.mark.parametrize(("activation", "function"), [(None, lambda y: y), ("gelu", functional.gelu)])
def test_batches_of_any_rank(activation, function):
    w, bias = randn(384, 256).round().clamp(-1, 1) / 8, randn(384).round()  # so that the sums are exact in bf16
    for x in (randn(256).round(), randn(3, 100, 256).round()):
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


def test_a_shape_that_is_first_seen_during_capture_runs_on_our_kernel(empty_cache):
    x, w = randn(40, 72), randn(56, 72)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cutlass_backend.linear(x, w)
    x.normal_()
    assert len(our_launches(graph.replay)[1]) == 1
    assert_rounded_once(out, x.double() @ w.double().T)


def test_new_sizes_disturb_no_other_thread(monkeypatch):
    monkeypatch.delattr(timer, "time_rounds")
    layer, done = torch.nn.Linear(512, 384, dtype=torch.bfloat16, device="cuda"), threading.Event()
    cutlass_backend.quantize_(layer, "int8")

    def sample():
        while not done.is_set():
            torch.multinomial(torch.ones(64, device="cuda"), 1)
            torch.cuda.synchronize()

    inputs = [randn(m, 512) for m in (1, 30, 300)]
    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        sampling = pool.submit(sample)
        try:
            _, ours = our_launches(lambda: [layer(x) for x in inputs])
        finally:
            done.set()
        sampling.result()
    assert len(ours) == 3


def test_new_sizes_reserve_no_memory(monkeypatch):
    one_kernel_for_each_spec(monkeypatch)
    x, w = randn(16, 4096), randn(10 * 1024, 4096)
    before = torch.cuda.memory_reserved()
    _, ours = our_launches(lambda: [cutlass_backend.linear(x, w[: 1024 * i]) for i in range(1, 11)])
    assert len(ours) == 10
    assert torch.cuda.memory_reserved() - before < 2**25


@pytest.mark.parametrize(
    ("m", "k", "dtype", "reason"),
    [(8, 30, torch.bfloat16, "has strides"), (8, 32, torch.float32, "bf16 or fp16"), (8, 0, torch.float16, "is empty")],
)
def test_what_we_cannot_run_goes_to_torch_with_a_warning(m, k, dtype, reason):
    inputs = randn(m, k, dtype=dtype), randn(16, k, dtype=dtype), randn(16, dtype=dtype)
    with pytest.warns(CutlassBackendWarning, match=reason):
        assert torch.equal(cutlass_backend.linear(*inputs), functional.linear(*inputs))
