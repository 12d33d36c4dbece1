"""Layers with quantised activations on our kernels. They share one ragged size, and so their builds."""

import pytest
import torch
from torch import nn

from cutlass_backend import CutlassBackendWarning
from tests.gpu.checks import ours_alone, poisoned
from tests.weights import SCALED_KINDS, scale_, untied_tokens, with_rounded_tokens

N, K = 200, 328


@pytest.fixture(autouse=True)
def _few_kernels(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")
    torch.manual_seed(0)


def layer_of(kind):
    return scale_(nn.Linear(K, N, dtype=torch.bfloat16, device="cuda").requires_grad_(False), kind)


def check(run, layer, kind, m):
    x = untied_tokens(kind, m, K, dtype=torch.bfloat16, device="cuda") if m == 1 else odd_tokens(kind, m)
    run(x)
    out, (name,) = poisoned(lambda: run(x))
    assert f"_{'sparse' if '2:4' in kind else 'dense'}_{kind.split()[0]}_" in name
    expected = with_rounded_tokens(layer, x if m == 1 else x[3:])
    errors = (out[-len(expected) :] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-8
    if m > 1:
        assert torch.equal(out[0], layer.bias)
        assert not out[1:3].isfinite().any()


def odd_tokens(kind, m):
    """The first is zero, and the next two are not finite."""
    x = untied_tokens(kind, m, K, dtype=torch.bfloat16, device="cuda")
    x[0], x[1, 7], x[2, 9] = 0, torch.nan, torch.inf
    return x


@pytest.mark.parametrize(("kind", "m"), [("int8", 1), *((kind, 13) for kind in SCALED_KINDS)])
def test_eager(kind, m):
    layer = layer_of(kind)
    check(layer, layer, kind, m)


@pytest.mark.usefixtures("fresh_inductor")
@pytest.mark.parametrize("kind", SCALED_KINDS)
def test_compiled(kind):
    layer = layer_of(kind)
    check(ours_alone(layer), layer, kind, 13)


@pytest.mark.usefixtures("fresh_inductor")
def test_compiled_by_inductor_alone_into_a_cuda_graph():
    layer = layer_of("fp8")
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    compiled(odd_tokens("fp8", 13))
    check(compiled, layer, "fp8", 13)


def test_without_a_kernel_torch_multiplies():
    layer, x = layer_of("fp8 2:4").double(), untied_tokens("fp8", 5, K, dtype=torch.float64, device="cuda")
    with pytest.warns(CutlassBackendWarning, match="widened and multiplied by torch"):
        torch.testing.assert_close(layer(x), with_rounded_tokens(layer, x), rtol=1e-4, atol=1e-4)
