"""The strides of `a` and `b`, which belong to the problem when its shape is static."""

from collections.abc import Sequence
from operator import mul

import torch

from cutlass_backend.runtime.operands import size_of
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.operands import Operand, operands_of

Strides = tuple[tuple[int, ...], ...]  # of `a` and `b`, or empty if they are those of random operands


def unless_usual(spec: GemmSpec, problem: Problem, strides: Sequence[Sequence[int]]) -> Strides:
    roles = operands_of(spec, problem)[:2]
    given = tuple(map(_significant, roles, strides))
    return () if given == tuple(_significant(role, _usual(role)) for role in roles) else given


def span_of(size: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + int(sum(map(mul, size, strides))) - sum(strides)


def with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy that is aligned as `x` is."""
    offset = int(x.storage_offset())
    copy = x.new_empty(offset + span_of(x.shape, strides)).as_strided(x.shape, strides, offset)
    fill(copy, x)
    return copy


def fill(x: torch.Tensor, values: torch.Tensor) -> None:
    """`copy_`, for an `x` that may be broadcast."""
    x = x[(None,) * (values.dim() - x.dim())]
    distinct = tuple(slice(extent if step else 1) for extent, step in zip(x.shape, x.stride(), strict=True))
    x[distinct] = values[distinct]


def _usual(role: Operand) -> tuple[int, ...]:
    return role.strides if role.batches is None else (role.batch_stride, *role.strides)


def _significant(role: Operand, strides: Sequence[int]) -> tuple[int, ...]:
    """An extent of one may come with any stride, so it gets the usual one."""
    return tuple(
        x if extent > 1 else usual for x, usual, extent in zip(strides, _usual(role), size_of(role), strict=True)
    )
