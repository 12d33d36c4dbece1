"""Epilogues, gated GEMMs and horizontal fusion under torch.compile."""

import pytest
import torch
from torch.nn.functional import gelu, linear, silu

from cutlass_backend.inductor import unfused
from tests.gpu.checks import assert_close_in_norm, ours_alone, randn
from tests.sm90.test_fusion import K, M, N, layers, run

pytestmark = pytest.mark.usefixtures("fresh_inductor")


@pytest.fixture(autouse=True)
def _only_fused(monkeypatch):
    """So that no near-tie decides what is tested."""
    monkeypatch.setattr(unfused, "kernel_tuners", lambda *_: {})


def test_bias_gelu_and_a_residual():
    def block(x, w, bias, residual):
        return gelu(linear(x, w, bias)) + residual

    inputs = randn(M, K), randn(N, K) / 16, randn(N), randn(M, N)
    out, (kernel,) = run(ours_alone(block), *inputs)
    assert kernel.startswith("cutlass_plugin_sm80_dense_bf16_rc_async_") and "gelu" in kernel
    assert_close_in_norm(out, block(*(x.double() for x in inputs)))


@pytest.mark.parametrize(("name", "is_split"), [("dense", False), ("int4", True)])
def test_gated(name, is_split):
    model, x = layers(name, *([2 * N] if is_split else [N, N])), randn(2, 9, K)

    def mlp(x):
        gate, up = model[0](x).chunk(2, -1) if is_split else (layer(x) for layer in model)
        return silu(gate) * up

    out, (kernel,) = run(ours_alone(mlp), x)
    assert kernel.startswith(f"cutlass_plugin_sm80_{name}_") and "_gated_" in kernel
    assert_close_in_norm(out, mlp(x))


@pytest.mark.parametrize("name", ["dense", "int4", "sparse"])
def test_parts(name):
    model, x = layers(name, 512, 128, 128), randn(2, 12, K)

    def project(x):
        return torch.cat([layer(x).sin() for layer in model], -1)

    out, (kernel,) = run(ours_alone(project), x)
    assert kernel.startswith(f"cutlass_plugin_sm80_{name}_") and "_parts4x1x1_" in kernel
    assert_close_in_norm(out, project(x))
