"""Quantises activations, with one scale for each token, or for each group of a token's values.

It is one reduction and then one pointwise op of the same size, which Inductor makes one kernel, or part of a norm's.
Eager calls are bound by the host, so they run one Triton kernel that gives the same bits.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import torch
from torch.nn import functional

from cutlass_backend import log, ops
from cutlass_backend.errors import SpecError
from cutlass_backend.runtime.compressed import scale_rows
from cutlass_backend.spec import WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.spec.tags import quoted

Quantiser = Callable[[torch.Tensor, torch.dtype], tuple[torch.Tensor, torch.Tensor]]


def activation_type(name: object) -> WeightType:
    """Reads an `activations` argument. Raises SpecError."""
    with suppress(SpecError):
        if (kind := WeightType(name)) is not WeightType.INT4:
            return kind
    raise SpecError(f'activations must be "int8", "fp8", or None to keep the dtype of the model, not {quoted(name)}')


def quantize(rows: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and fp32 scales [..., 1]."""
    codes, scales = scale_rows(rows, dtype)
    if dtype != torch.int8 and triton_lacks_fp8(rows.device):
        return torch.ops.cutlass_backend.opaque_to_fp8(codes), scales
    return codes.to(dtype), scales


def quantize_padded(rows: torch.Tensor, dtype: torch.dtype, group: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes whose K is padded with zeros to a multiple of 16, as a weight's is, and scales [M, groups]."""
    (m, k), unit = rows.shape, group or ALIGNMENT_BYTES
    padded = functional.pad(rows, (0, -k % unit)) if k % unit else rows.contiguous()
    is_eager = not (ops.is_observed(rows, None) or ops.is_transformed())
    suits_kernel = (
        is_eager and rows.is_cuda and rows.itemsize == 2 and m * k > 0 and padded.data_ptr() % ALIGNMENT_BYTES == 0
    )
    run = _eager_quantiser(rows.device, rows.dtype, dtype, group) if suits_kernel else quantize
    if group is None:
        return run(padded, dtype)
    groups = padded.shape[1] // group
    codes, scales = run(padded.view(m, groups, group), dtype)  # in 2-D, a symbolic M would take two kernels
    codes = codes.view(padded.shape)
    return codes[:, : k + -k % ALIGNMENT_BYTES] if k % group else codes, scales.view(m, groups)


@cache
def _eager_quantiser(device: torch.device, dtype: torch.dtype, codes: torch.dtype, group: int | None) -> Quantiser:
    """The Triton kernel, if it builds. A program that is deployed with a warm cache may have no compiler."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):  # Triton would round FP8 twice
        return quantize
    try:
        from cutlass_backend.weights import activation_kernel  # Triton is slow to import

        kernel = partial(activation_kernel.quantize, is_grouped=group is not None)
        kernel(torch.zeros(1, ALIGNMENT_BYTES, dtype=dtype, device=device), codes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's have no common base
        log.warn_once(f"eager W8A8 layers quantise their input in several kernels, because Triton failed: {error}")
        return quantize
    return kernel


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
