"""What `mixed_mm`, `sparse_mm` and `scaled_mm` share as torch ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def define_op(
    name: str,
    arguments: str,
    run: Callable[..., torch.Tensor],
    fake: Callable[..., torch.Tensor],
    under_autocast: Callable[..., torch.Tensor] | None,
    save_for_backward: Callable[..., None],
    backward: Callable[..., Any],
) -> Any:
    """`under_autocast` takes the device type first. Without it, autocast leaves the op alone."""
    qualified = f"cutlass_backend::{name}"
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides  # the strides hold the weight's padding
    torch.library.define(qualified, f"({arguments}) -> Tensor", tags=tags)
    op = getattr(torch.ops.cutlass_backend, name).default
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(op, fake)
    torch.library.register_autograd(op, backward, setup_context=save_for_backward)
    if under_autocast:
        for device_type, key in _AUTOCAST_KEYS.items():
            torch.library.impl(qualified, key, partial(under_autocast, device_type))
    return op


def autocast(x: torch.Tensor, device_type: str) -> torch.Tensor:
    """An activation or a bias, as autocast hands it to a GEMM."""
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device_type)) if eligible else x
