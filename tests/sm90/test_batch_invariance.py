"""Different kernels serve different batch sizes, and give each row the same bits."""

from functools import partial

import pytest
import torch
from torch import nn

import cutlass_backend
from tests import experts
from tests.gpu.checks import randn
from tests.gpu.invariance import ROWS, kernels_that_agree
from tests.weights import ALL_KINDS, convert_

N, K = 4096, 2176


@pytest.fixture(autouse=True)
def _invariant(_sm90, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_BATCH_INVARIANT", "1")


def layer_of(kind):
    layer = nn.Linear(K, N, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    if kind == "dense":
        return partial(cutlass_backend.linear, weight=layer.weight, bias=layer.bias)
    if kind == "fp8 blocks":
        cutlass_backend.quantize_(layer, *experts.FORMATS[kind])
    else:
        convert_(layer, kind)
    return layer


@pytest.mark.parametrize("kind", ["dense", "fp8 blocks", *ALL_KINDS])
def test_eager_calls(kind):
    _, kernels = kernels_that_agree(layer_of(kind), randn(ROWS, K))
    assert len(kernels) > 1


@pytest.mark.usefixtures("fresh_inductor")
@pytest.mark.parametrize("kind", ["dense", "int4"])
def test_compiled_calls_agree_with_eager_ones(kind):
    layer, x = layer_of(kind), randn(ROWS, K)
    out, kernels = kernels_that_agree(torch.compile(lambda x: layer(x), backend="cutlass"), x)
    assert len(kernels) > 1
    assert torch.equal(out, layer(x))


@pytest.mark.parametrize("kind", [None, "int4"])
def test_experts(kind):
    _, kernels = kernels_that_agree(experts.layer(kind=kind, device="cuda"), *experts.routed(ROWS, device="cuda"))
    assert len(kernels) > 2
