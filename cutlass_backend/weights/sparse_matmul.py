"""Multiplies by a 2:4 weight: on our kernels where they can, and otherwise in plain torch."""

from functools import partial

import torch

from cutlass_backend.runtime.compressed import to_dense
from cutlass_backend.weights.launching import MAKES_DENSE, Describe, in_torch, linear_spec, on_our_kernels
from cutlass_backend.weights.operands import check_sparse_operands


def matmul(
    a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None, activation: str | None = None
) -> torch.Tensor:
    """`sparse_mm` and then an activation, without autograd."""

    def check() -> Describe:
        check_sparse_operands(a, b, metadata, bias)
        return partial(linear_spec, a, bias, activation, sparse=True)

    out = on_our_kernels(MAKES_DENSE, check, a, b, (metadata, bias), activation)
    return without_kernels(a, b, metadata, bias, activation) if out is None else out


def without_kernels(
    a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None, activation: str | None = None
) -> torch.Tensor:
    return in_torch(a, to_dense(a.shape[1], b, metadata), bias, activation)
