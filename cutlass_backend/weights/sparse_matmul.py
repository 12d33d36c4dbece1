"""Multiplies by a 2:4 weight: on our kernels where they can, and otherwise in plain torch."""

from functools import partial

import torch

from cutlass_backend.runtime.sparse import to_dense
from cutlass_backend.weights.launching import MAKES_DENSE, Dispatchers, in_torch, linear_spec, readable, try_tuning
from cutlass_backend.weights.operands import check_sparse_operands

_dispatchers = Dispatchers()


def matmul(
    a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None, activation: str | None = None
) -> torch.Tensor:
    """`sparse_mm` and then an activation, without autograd. Eager decoding is bound by the time spent here."""
    inputs = (metadata,) if bias is None else (metadata, bias)
    key = (
        *[(x.shape, x.dtype, x.device) for x in (a, b, *inputs)],
        activation,
        torch.are_deterministic_algorithms_enabled(),
    )
    dispatcher = _dispatchers.get(key)
    if dispatcher is None:
        check_sparse_operands(a, b, metadata, bias)
        dispatcher = try_tuning(a, b.shape[1], partial(linear_spec, a, bias, activation, sparse=True), MAKES_DENSE)
        if dispatcher is None:
            return without_kernels(a, b, metadata, bias, activation)
        _dispatchers.remember(key, dispatcher)
    out = a.new_empty((a.shape[0], b.shape[1]))
    dispatcher(readable(a), b, *inputs, out=out)
    return out


def without_kernels(
    a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None, activation: str | None = None
) -> torch.Tensor:
    return in_torch(a, to_dense(a.shape[1], b, metadata), bias, activation)
