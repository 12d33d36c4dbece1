"""`linear` and `matmul` by a quantised or 2:4 weight. Dynamo traces these, and eager decoding is bound by them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.weights.launching import DEQUANTISES, MAKES_DENSE, warn_fallback
from cutlass_backend.weights.registration import autocast

if TYPE_CHECKING:
    from cutlass_backend.weights.base import CompressedWeight


def linear(
    x: torch.Tensor, weight: CompressedWeight, bias: torch.Tensor | None = None, activation: str | None = None
) -> torch.Tensor:
    return _product(x, weight, not weight.transposed, bias, activation)


def matmul(x: torch.Tensor, weight: CompressedWeight) -> torch.Tensor:
    return _product(x, weight, weight.transposed, None, None)


def _product(
    x: torch.Tensor, weight: CompressedWeight, sums_over_k: bool, bias: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    dtype = weight.dtype
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        x, bias = autocast(x, device_type), None if bias is None else autocast(bias, device_type)
        dtype = x.dtype
    if x.dtype != dtype or (bias is not None and bias.dtype != dtype):
        others = f"the weight is {dtype}" + ("" if bias is None else f" and the bias {bias.dtype}")
        raise SpecError(f"x is {x.dtype}, but {others}")
    n, k = weight.packing.n, weight.packing.k
    if x.dim() < 1 or x.shape[-1] != (k if sums_over_k else n):
        raise SpecError(f"x must be [..., {k if sums_over_k else n}] for this weight, not {list(x.shape)}")
    if weight.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("a packed weight cannot be trained; call requires_grad_(False) on it")

    if not sums_over_k:
        return activate(functional.linear(x, weight.expand_parts(dtype).t(), bias), activation)
    if not _is_transformed():
        if bias is not None and bias.shape != (n,) and bias.shape in [(), (1,), (1, n)]:  # which `linear` broadcasts
            bias = bias.reshape(-1).expand(n).contiguous()
        return weight.project(x.reshape(-1, k), bias, activation).view(*x.shape[:-1], n)
    if x.is_cuda and not torch.compiler.is_compiling():
        warn_fallback(
            MAKES_DENSE if weight.IS_SPARSE else DEQUANTISES,
            "it is under a function transform, or forward-mode autograd",
        )
    return activate(weight.project_in_torch(x, bias), activation)


def _is_transformed() -> bool:
    """The op has no rule for vmap or forward mode, and would drop a tangent without a word."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def needs_gradient(rows: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and (rows.requires_grad or (bias is not None and bias.requires_grad))


def is_unobserved(rows: torch.Tensor, part: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether neither autograd nor a tracer needs to see the op, whose dispatch costs more than a launch."""
    return not (
        torch.compiler.is_compiling()
        or type(rows) is not torch.Tensor
        or type(part) is not torch.Tensor
        or needs_gradient(rows, bias)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )
