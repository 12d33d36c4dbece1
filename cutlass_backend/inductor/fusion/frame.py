"""How a node's elements lie in a GEMM's result, and so which tensors can be broadcast to it by an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import RESHAPES, View, aten, same_sizes
from cutlass_backend.spec import Broadcast

REARRANGEMENTS = (*RESHAPES, aten.permute.default)


class Frame(NamedTuple):
    """The result, reshaped and then permuted."""

    shape: tuple[Any, ...] | None = None  # of numbers and nodes
    order: tuple[int, ...] = ()

    def after(self, node: Any) -> Frame | None:
        """Through one of `REARRANGEMENTS`."""
        if node.target in RESHAPES:
            return None if self.order else Frame(tuple(node.args[1]))
        before = self.order or range(len(node.args[1]))
        order = [before[dim] for dim in node.args[1]]
        return Frame(self.shape, () if order == sorted(order) else tuple(order))

    def apply(self, result: Node) -> View:
        view = View(result) if self.shape is None else View(result).then(aten.reshape.default, list(self.shape))
        return view.then(aten.permute.default, list(self.order)) if self.order else view

    def undo(self, x: View, rank: int) -> View:
        """The permutation, for a tensor that broadcasts to a node of that rank."""
        if not self.order or not x.value.dim():
            return x
        for _ in range(rank - x.value.dim()):
            x = x.then(aten.unsqueeze.default, 0)
        return x.then(aten.permute.default, [self.order.index(dim) for dim in range(rank)])

    def as_input(self, x: Node, user: Node, extents: Sequence[Any]) -> tuple[View, Broadcast]:
        """`user` is in this frame, and `extents` are the result's [batches,] M and N. Raises UnsupportedError."""
        rank = value(user).dim()
        view = self.undo(View(x), rank)
        tensor, shape = view.value, self.undo(View(user), rank).value.shape
        sizes = [*[1] * (rank - tensor.dim()), *tensor.shape]
        groups = _groups(shape, extents)
        varies = [{not _is_one(sizes[dim]) for dim in group} for group in groups]
        if any(len(each) > 1 for each in varies):
            raise UnsupportedError(f"{x} is neither a scalar, a row, a column nor a whole matrix")
        broadcast = next(each for each in Broadcast if each.varies == (any(varies[-2]), any(varies[-1])))
        if broadcast is Broadcast.FULL and not _has_rows(tensor, [[dim - rank for dim in x] for x in groups[-2:]]):
            raise UnsupportedError(f"{x} is not row-major")
        return view, broadcast


def _groups(shape: Sequence[Any], extents: Sequence[Any]) -> list[list[int]]:
    """The dimensions that make up each extent. After a reshape that mixes them, each has them all."""
    dims = [dim for dim, size in enumerate(shape) if not _is_one(size)]
    groups, rest = [], dims
    for extent in extents:
        counts = (n for n in range(len(rest) + 1) if same_sizes([prod(shape[dim] for dim in rest[:n])], [extent]))
        if (count := next(counts, None)) is None:
            return [dims for _ in extents]
        groups.append(rest[:count])
        rest = rest[count:]
    return groups


def _has_rows(x: torch.Tensor, groups: list[list[int]]) -> bool:
    """Whether it can be viewed as a matrix with contiguous rows."""
    neighbours = [pair for group in groups for pair in pairwise(group)]
    strides = [x.stride(groups[-1][-1]), *(x.stride(outer) for outer, _ in neighbours)]
    return same_sizes(strides, [1, *(x.stride(inner) * x.shape[inner] for _, inner in neighbours)])


def _is_one(size: Any) -> bool:
    return same_sizes([size], [1])
