"""Prologues on the GPU: their roundings, and models under torch.compile."""

from dataclasses import replace

import pytest
import torch

import cutlass_backend
from cutlass_backend import GemmSpec, Kernel, LeanConfig, WeightFormat
from cutlass_backend.inductor import unfused
from cutlass_backend.kernels import DecodeConfig
from cutlass_backend.runtime.compressed import CODE_DTYPES
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Prologue, WeightType
from cutlass_backend.weights.activations import quantize
from tests.gpu.checks import assert_pdl_changes_nothing, ours_alone, poisoned, randn
from tests.norms import EPS, NORMS, WEIGHTS, Block

K = 1032
CONFIG = DecodeConfig(16, 8, 8, 2)


def run(spec, *operands, config=CONFIG):
    out, ours = our_launches(lambda: cutlass_backend.run(Kernel(spec, config), *operands))
    assert len(ours) == 1
    return out


@pytest.mark.parametrize("name", ["llama", "gemma", "olmo"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", [CONFIG, replace(CONFIG, separate_norm=True)], ids=str)
def test_a_norm_has_eagers_bits_but_for_ties(name, dtype, config):
    norm, kind = NORMS[name]
    x, residual, weight = randn(13, K, dtype=dtype), randn(13, K, dtype=dtype), randn(1, K, dtype=dtype)
    x[1], x[2, 5], residual[1] = 0, torch.nan, 0
    total, identity = torch.empty_like(x), torch.eye(K, dtype=dtype, device="cuda").T
    out = run(GemmSpec(dtype, prologue=Prologue(True, EPS, kind)), x, identity, weight, residual, total, config=config)
    torch.testing.assert_close(total, x + residual, rtol=0, atol=0, equal_nan=True)
    assert out[2].isnan().all()
    assert (out != norm(total, weight)).float().mean(1)[[0, 1, *range(3, 13)]].mean() < 0.003


@pytest.mark.parametrize("codes", [WeightType.INT8, WeightType.FP8])
def test_quantising_gives_the_codes_and_scales_of_an_eager_layer(codes):
    x, identity = randn(11, K), torch.eye(K, K + 8, device="cuda").to(CODE_DTYPES[codes])[:, :K].T
    x[1], x[2, 5], x[3, 7] = 0, torch.nan, torch.inf
    spec = GemmSpec("bf16", weights=WeightFormat(codes), out_dtype="fp32", prologue=Prologue(quantizes=True))
    out, (expected, scales) = run(spec, x, identity), quantize(x, CODE_DTYPES[codes])
    finite = [0, 1, *range(4, 11)]
    torch.testing.assert_close(out[finite], (expected.float() * scales)[finite], rtol=1e-6, atol=0)
    assert not out[2:4].isfinite().any()


@pytest.mark.usefixtures("fresh_inductor")
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(("tokens", "competes"), [(3, False), (3, True), (40, True)])
@torch.no_grad()
def test_a_block_is_right_fused_and_whichever_form_wins(weights, tokens, competes, monkeypatch):
    if not competes:
        monkeypatch.setattr(unfused, "kernel_tuners", lambda *_: {})
    block, inputs = Block(512, weights, "cuda"), (randn(tokens, 1, 512), randn(tokens, 1, 512))
    compiled = ours_alone(block)
    compiled(*inputs)
    results, ours = poisoned(lambda: compiled(*inputs))
    assert len(ours) == 4
    assert (competes and "w8a8" in weights) or sum("add_rmsnorm" in name for name in ours) == 2
    for found, expected in zip(results, block(*inputs), strict=True):
        assert (found - expected).float().norm() < (0.08 if "w8a8" in weights else 0.01) * expected.float().norm()


def test_a_separate_norm_waits_for_the_kernel_before_it_and_its_gemm_for_the_norm():
    spec = GemmSpec("bf16", prologue=Prologue(True, EPS, "after_rounding"))
    kernels = [Kernel(spec, x) for x in (replace(CONFIG, separate_norm=True), LeanConfig(64, 16, 128, 4, swap=True))]
    first, weight, b = randn(8, 2048), randn(1, 2048), randn(2048, 2048).T / 45

    def chain(settle):
        x = residual = first
        for kernel in kernels * 8:
            total = torch.empty_like(x)
            x, residual = cutlass_backend.run(kernel, x, b, weight, residual, total), total
            settle()
        return x

    assert_pdl_changes_nothing(chain, launches=16)
