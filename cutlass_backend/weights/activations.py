"""Quantises activations, with one scale for each token, or for each group of a token's values.

It is one reduction and then one pointwise op of the same size, which Inductor makes one kernel, or part of a norm's.
"""

from contextlib import suppress

import torch
from torch.nn import functional

from cutlass_backend.errors import SpecError
from cutlass_backend.spec import WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.spec.tags import quoted

LARGEST_CODES = {torch.int8: 127, torch.float8_e4m3fn: 448}


def activation_type(name: object) -> WeightType:
    """Reads an `activations` argument. Raises SpecError."""
    with suppress(SpecError):
        if (kind := WeightType(name)) is not WeightType.INT4:
            return kind
    raise SpecError(f'activations must be "int8", "fp8", or None to keep the dtype of the model, not {quoted(name)}')


def quantize(rows: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and fp32 scales [..., 1]. A NaN or an infinity reaches its row's scale, and so that row's results."""
    values = rows.float()
    # A row of zeros needs a finite reciprocal. Dynamo would make a global float an input of the graph.
    smallest = torch.finfo(torch.float32).smallest_normal
    scales = (values.abs().amax(-1, keepdim=True) * (1 / LARGEST_CODES[dtype])).clamp_min(smallest)
    codes = values * scales.reciprocal()  # any excess over the largest code is far less than half a step
    if dtype == torch.int8:
        return codes.round().to(dtype), scales
    if triton_lacks_fp8(rows.device):
        return torch.ops.cutlass_backend.opaque_to_fp8(codes), scales
    return codes.to(dtype), scales


def quantize_padded(rows: torch.Tensor, dtype: torch.dtype, group: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes whose K is padded with zeros to a multiple of 16, as a weight's is, and scales [M, groups]."""
    (m, k), unit = rows.shape, group or ALIGNMENT_BYTES
    padded = functional.pad(rows, (0, -k % unit)) if k % unit else rows.contiguous()
    if group is None:
        return quantize(padded, dtype)
    groups = padded.shape[1] // group
    codes, scales = quantize(padded.view(m, groups, group), dtype)  # in 2-D, a symbolic M would take two kernels
    codes = codes.view(padded.shape)
    return codes[:, : k + -k % ALIGNMENT_BYTES] if k % group else codes, scales.view(m, groups)


def triton_lacks_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float8_e4m3fn)


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
triton_lacks_fp8._dynamo_marked_constant = True  # type: ignore[attr-defined]
torch.library.define("cutlass_backend::opaque_to_fp8", "(Tensor x) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
torch.library.impl("cutlass_backend::opaque_to_fp8", "default", to_fp8)
torch.library.register_fake("cutlass_backend::opaque_to_fp8", to_fp8)
torch.library.register_vmap("cutlass_backend::opaque_to_fp8", lambda _, dims, x: (to_fp8(x), dims[0]))
