"""Multiplies 8-bit activations by an 8-bit weight: on our kernels where they can, and otherwise in plain torch."""

from functools import partial

import torch
from torch.nn import functional

from cutlass_backend.runtime.compressed import decompress, to_positions
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.runtime.operands import dtype_of, weight_type_of
from cutlass_backend.spec import GemmSpec
from cutlass_backend.spec.epilogue import scaled_linear_epilogue
from cutlass_backend.weights.launching import WIDENS, Describe, on_our_kernels
from cutlass_backend.weights.operands import check_scaled_operands

_INT_MM_UNIT = 32  # cuBLAS takes any M from this on, with an N and a K that are multiples of it


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    metadata: torch.Tensor | None,
    a_scales: torch.Tensor,
    b_scales: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    *,
    activation: str | None = None,
) -> torch.Tensor:
    """`scaled_mm` and then an activation, without autograd."""
    inputs = metadata, a_scales, b_scales, bias

    def check() -> Describe:
        check_scaled_operands(a, b, *inputs, out_dtype)
        bias_dtype = None if bias is None else bias.dtype
        return partial(scaled_spec, a.dtype, metadata is not None, b_scales.dtype, bias_dtype, out_dtype, activation)

    out = on_our_kernels(WIDENS, check, a, b, inputs, activation, out_dtype=out_dtype)
    return without_kernels(a, b, *inputs, out_dtype, activation) if out is None else out


def scaled_spec(
    codes: torch.dtype,
    sparse: bool,
    b_scales: torch.dtype,
    bias: torch.dtype | None,
    out: torch.dtype,
    activation: str | None = None,
) -> GemmSpec:
    """Its operands are the op's tensors, in order. Raises UnsupportedError."""
    bias_dtype = None if bias is None else dtype_of(bias)
    epilogue = scaled_linear_epilogue(dtype_of(out), dtype_of(b_scales), bias_dtype, activation)
    return GemmSpec(dtype_of(out), epilogue=epilogue, sparse=sparse, operands=weight_type_of(codes))


def without_kernels(
    a: torch.Tensor,
    b: torch.Tensor,
    metadata: torch.Tensor | None,
    a_scales: torch.Tensor,
    b_scales: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    activation: str | None = None,
) -> torch.Tensor:
    """Sums exactly for int8, and in fp32 for FP8, as the kernels do."""
    if a.dtype != torch.int8:
        wide = torch.float16 if a.is_cuda else torch.float32  # e4m3 is exact in fp16, which a GPU multiplies faster
        a, b = a.to(wide), b.to(wide)
    if metadata is not None:
        n, k = b.shape[1], a.shape[1]
        b = decompress(b.t(), to_positions(metadata, 1, n, k), k).t()
    if a.dtype == torch.int8:
        sums = _exact_sums(a, b).float()
    else:
        with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
            sums = torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a @ b
    out = sums * a_scales * b_scales
    return activate((out if bias is None else out + bias).to(out_dtype), activation)


def _exact_sums(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """AOTInductor traces this, so unlike `aten_8bit.int_mm` it asks nothing about M or about addresses."""
    if not a.is_cuda or not b.numel():
        return a.double() @ b.double()  # `_int_mm` is a plain loop on many CPUs
    k, n = b.shape
    left = functional.pad(a, (0, -k % _INT_MM_UNIT, 0, _INT_MM_UNIT)).contiguous()
    right = functional.pad(b.t(), (0, -k % _INT_MM_UNIT, 0, -n % _INT_MM_UNIT)).contiguous()
    return torch._int_mm(left, right.t())[: a.shape[0], :n]
