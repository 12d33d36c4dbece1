"""Multiplies by a quantised weight: on our kernels where they can, and otherwise in plain torch."""

from functools import partial

import torch

from cutlass_backend.runtime.compressed import dequantize
from cutlass_backend.weights.launching import DEQUANTISES, Describe, in_torch, linear_spec, on_our_kernels
from cutlass_backend.weights.operands import check_operands, format_of


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor | None,
    points: torch.Tensor | None,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_size: int | None,
    activation: str | None = None,
) -> torch.Tensor:
    """`mixed_mm` and then an activation, without autograd."""
    inputs = scales, points, offsets, bias

    def check() -> Describe:
        return partial(linear_spec, a, bias, activation, check_operands(a, b, *inputs, group_size))

    out = on_our_kernels(DEQUANTISES, check, a, b, inputs, group_size, activation)
    return without_kernels(a, b, *inputs, group_size, activation) if out is None else out


def without_kernels(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor | None,
    points: torch.Tensor | None,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_size: int | None,
    activation: str | None = None,
) -> torch.Tensor:
    weights = format_of(b, scales, points, offsets, group_size)
    sides = [x for x in (scales, points, offsets) if x is not None]
    return in_torch(a, dequantize(weights, a.shape[1], b, *sides, dtype=a.dtype), bias, activation)
