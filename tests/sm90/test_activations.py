"""Layers with quantised activations on our kernels. They share one ragged size, and so their builds."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.profiler import DeviceType, ProfilerActivity, profile

from cutlass_backend import CutlassBackendWarning, quantize_
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.compressed import LARGEST_CODES
from cutlass_backend.weights import activations
from tests.gpu.checks import ours_alone, poisoned
from tests.test_activation_kernel import check_kernel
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("codes", LARGEST_CODES)
def test_the_eager_kernel_gives_the_bits_of_torch(dtype, codes):
    check_kernel("cuda", dtype, codes)


@pytest.mark.parametrize("kind", [*SCALED_KINDS, "blocks"])
def test_a_repeated_eager_call_is_two_launches_with_the_same_bits(kind):
    layer = nn.Linear(384, N, dtype=torch.bfloat16, device="cuda").requires_grad_(False)
    quantize_(layer, "fp8", 128, "fp8") if kind == "blocks" else scale_(layer, kind)
    x = torch.randn(2, 7, 384, dtype=torch.bfloat16, device="cuda")
    with mock.patch.object(activations, "_eager_quantiser", return_value=activations.quantize):
        expected = layer(x)
    layer(x)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        out = layer._cached_launch(x, layer._parameters)
        torch.cuda.synchronize()
    first, second = [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]
    assert first == "quantize_rows" and second.startswith(NAME_PREFIX)
    assert torch.equal(out, expected)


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
