"""The kernel that quantises an eager call's activations must give the bits of the torch ops that a compile runs."""

import os
import subprocess
import sys

import pytest
import torch

from cutlass_backend import CutlassBackendWarning
from cutlass_backend.weights import activations

triton = pytest.importorskip("triton")


def check_kernel(device, dtype, codes):
    """Every finite value occurs. Some sizes cross the kernel's tiles."""
    from cutlass_backend.weights import activation_kernel

    torch.manual_seed(0)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).nan_to_num(0, 0, 0)
    for values in [every.view(-1, 4, 128), every.view(16, -1), torch.randn(5, 7, 128), torch.randn(5, 8208)]:
        values = values.to(device, dtype, copy=True)
        values[0], values[1].view(-1)[7], values[2].view(-1)[9] = 0, torch.nan, -torch.inf
        found, scales = activation_kernel.quantize(values, codes, is_grouped=values.dim() == 3)
        expected, expected_scales = activations.quantize(values, codes)
        torch.testing.assert_close(scales, expected_scales, rtol=0, atol=0, equal_nan=True)
        is_finite = scales.isfinite().squeeze(-1)
        assert torch.equal(found.view(torch.int8)[is_finite], expected.view(torch.int8)[is_finite])


def test_the_kernel_in_the_interpreter():
    """Only in fp16 and int8, since the interpreter does not round other types as a GPU does."""
    program = f"import torch, {__name__} as tests; tests.check_kernel('cpu', torch.float16, torch.int8)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
def test_the_kernel_rounds_once_to_fp8(tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from cutlass_backend.weights.activation_kernel import OPTIONS, TOKEN_TILE, quantize_rows

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*bf16", "*fp8e4nv", "*fp32", "i32", "i32", "constexpr", "constexpr"]
    signature = dict(zip(quantize_rows.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(quantize_rows, signature, {"height": TOKEN_TILE[0], "step": TOKEN_TILE[1]})
    assert "cvt.rn.satfinite.e4m3x2.f32" in triton.compile(source, GPUTarget("cuda", 90, 32), OPTIONS).asm["ptx"]


def test_torch_quantises_with_a_warning_if_triton_cannot_build(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("cutlass_backend.weights.activation_kernel.quantize", fail)
    with pytest.warns(CutlassBackendWarning, match="in several kernels, because Triton failed: Failed to find C"):
        chosen = activations._eager_quantiser.__wrapped__(torch.device("cpu"), torch.bfloat16, torch.int8, None)
    assert chosen is activations.quantize
