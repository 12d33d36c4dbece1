"""Multiplies by a quantised weight: on our kernels where they can, and otherwise in plain torch."""

from functools import partial

import torch

from cutlass_backend.runtime.quantized import dequantize
from cutlass_backend.weights.launching import DEQUANTISES, Dispatchers, in_torch, linear_spec, readable, try_tuning
from cutlass_backend.weights.operands import check_operands, format_of

_dispatchers = Dispatchers()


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
    """`mixed_mm` and then an activation, without autograd. Eager decoding is bound by the time spent here."""
    inputs = [x for x in (scales, points, offsets, bias) if x is not None]
    described = [x if x is None else (x.shape, x.dtype, x.device) for x in (a, b, scales, points, offsets, bias)]
    key = (*described, group_size, activation, torch.are_deterministic_algorithms_enabled())
    dispatcher = _dispatchers.get(key)
    if dispatcher is None:
        weights = check_operands(a, b, scales, points, offsets, bias, group_size)
        dispatcher = try_tuning(a, b.shape[1], partial(linear_spec, a, bias, activation, weights), DEQUANTISES)
        if dispatcher is None:
            return without_kernels(a, b, scales, points, offsets, bias, group_size, activation)
        _dispatchers.remember(key, dispatcher)
    out = a.new_empty((a.shape[0], b.shape[1]))
    dispatcher(readable(a), b, *inputs, out=out)
    return out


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
