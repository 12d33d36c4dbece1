"""Where torch multiplies in place of our kernels, it gives their numbers."""

import pytest
import torch
from torch import nn

from cutlass_backend import ops
from cutlass_backend.runtime import fallback
from cutlass_backend.weights import activations as tokens
from tests.weights import SCALED_KINDS, cancelling_int8, scale_, untied_tokens, with_rounded_tokens


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 24, 16384), (13, 201, 16390), (257, 64, 16384), (0, 8, 16), (3, 0, 16), (3, 8, 0), (2, 1, 1)]
)
def test_int8_sums_are_exact_without_kernels(m, n, k):
    arguments, exact = cancelling_int8(m, n, k, "cuda")
    spec, dtype = ops.describe_scaled(*arguments)
    assert torch.equal(fallback.compute(spec, *filter(torch.is_tensor, arguments), dtype=dtype), exact)


@pytest.mark.filterwarnings("ignore:.*under a function transform")
@pytest.mark.parametrize("kind", SCALED_KINDS)
@pytest.mark.parametrize("triton_lacks_fp8", [False, True])
def test_function_transforms_round_the_input_too(kind, triton_lacks_fp8, monkeypatch):
    monkeypatch.setattr(tokens, "triton_lacks_fp8", lambda _: triton_lacks_fp8)
    layer, x = scale_(nn.Linear(328, 200, device="cuda"), kind), untied_tokens(kind, 3, 5, 328, device="cuda")
    for out in (torch.vmap(layer)(x), torch.func.jvp(layer, (x,), (x,))[0], torch.func.vjp(layer, x)[0]):
        torch.testing.assert_close(out, with_rounded_tokens(layer, x).float(), rtol=1e-4, atol=1e-4)
