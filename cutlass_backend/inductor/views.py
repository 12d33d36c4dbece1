"""Helpers for the FX graph: traced values, and views that can be inspected before they are added to it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from math import inf, prod
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Broadcast

_UNKNOWN = 4096  # stands in for a size that depends on data
aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
REARRANGEMENTS = (*RESHAPES, aten.permute.default)
# By whether an input varies along the outer and the inner dimensions of M, and along N.
_PARTIAL: dict[object, Broadcast] = {
    ((True, False), (True,)): Broadcast.RUNS,
    ((False, True), (True,)): Broadcast.PERIODIC,
}


def value(node: Any) -> torch.Tensor:
    return cast(torch.Tensor, node.meta["val"])


def hints(numbers: Sequence[int | torch.SymInt]) -> list[int]:
    return [(x.node.hint or _UNKNOWN) if isinstance(x, torch.SymInt) else x for x in numbers]


def upper_bound(size: Any, shape_env: Any = None) -> float | None:
    """The most that a symbolic size can be, or None for a static one. A sympy expression needs its `shape_env`."""
    if isinstance(size, torch.SymInt):
        size, shape_env = size.node.expr, size.node.shape_env
    if sympy.sympify(size).is_number:
        return None
    upper = shape_env.bound_sympy(size).upper
    return int(upper) if isinstance(upper, sympy.Integer) else inf


@dataclass(frozen=True)
class View:
    source: Node
    steps: tuple[tuple[Any, tuple[Any, ...]], ...] = ()  # each an op, and its arguments after the tensor

    @staticmethod
    def without_casts(node: Node) -> View:
        """The node's value before any casts. Kernels read scales and biases in any precision, which saves a launch."""
        is_cast = node.target is CAST
        if node.kwargs or not (is_cast or is_view(node)):
            return View(node)
        operand: Any = node.args[0]
        if any(value(x).dtype not in TORCH_DTYPES.values() for x in (operand, node)) or node.target is aten.view.dtype:
            return View(node)
        view = View.without_casts(operand)
        return view if is_cast else view.then(node.target, *node.args[1:])

    def then(self, op: Any, *args: Any) -> View:
        return View(self.source, (*self.steps, (op, args)))

    def arranged(self, order: Sequence[int], shape: Sequence[int]) -> View:
        """Permuted, then reshaped. A scalar stays one, since Inductor may lower it to a number, which has no views."""
        return self.then(aten.permute.default, order).then(aten.reshape.default, shape) if order else self

    @property
    def is_stored(self) -> bool:
        """Whether the source is in memory before the graph runs."""
        return self.source.op in ("placeholder", "get_attr")

    @property
    def identity(self) -> tuple[Node, str]:
        """A key that is equal for equal tensors, even though each comes from its own views and casts."""
        node: Any = self.source
        steps: list[Any] = [self.steps]
        while is_view(node) or node.target in (CAST, aten.clone.default):
            steps.append((node.target, node.args[1:], node.kwargs))
            node = node.args[0]
        return node, repr(map_arg(steps, _size_or_node))

    @property
    def value(self) -> torch.Tensor:
        x = value(self.source)
        for op, args in self.steps:
            x = _evaluate(op, (x, *args))
        return x

    def add_to(self, graph: Graph) -> Node:
        node = self.source
        for op, args in self.steps:
            node = add_call(graph, op, node, *args)
        return node


def _size_or_node(node: Node) -> Any:
    """Each reshape has its own node for a product of symbolic sizes."""
    size = node.meta.get("val")
    return size if isinstance(size, torch.SymInt) else node


def add_call(graph: Graph, op: Any, *args: Any, **constants: Any) -> Node:
    node = graph.call_function(op, args, constants)
    node.meta["val"] = _evaluate(op, args, **constants)
    return node


def is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def same_sizes(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(statically_known_true(x == y) for x, y in zip(these, those, strict=True))


def _evaluate(op: Any, args: tuple[Any, ...], **constants: Any) -> Any:
    with V.fake_mode, enable_python_dispatcher():
        return op(*map_arg(args, value), **constants)


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_alias(node: Any) -> bool:
    return is_view(node.args[0] if node.target is operator.getitem else node)


def base_of(node: Any) -> Any:
    return base_of(node.args[0]) if is_alias(node) else node


class ResultView(NamedTuple):
    """How a later node's elements lie in a GEMM's output: that output reshaped, and then permuted."""

    shape: tuple[Any, ...] | None = None  # of numbers and nodes
    order: tuple[int, ...] = ()

    def after(self, node: Any) -> ResultView | None:
        """The view after one more of `REARRANGEMENTS`, or None if that is a reshape after a permute."""
        if node.target in RESHAPES:
            return None if self.order else ResultView(tuple(node.args[1]))
        before = self.order or range(len(node.args[1]))
        order = [before[dim] for dim in node.args[1]]
        return ResultView(self.shape, () if order == sorted(order) else tuple(order))

    def apply(self, result: Node) -> View:
        view = View(result) if self.shape is None else View(result).then(aten.reshape.default, list(self.shape))
        return view.then(aten.permute.default, list(self.order)) if self.order else view

    def undo(self, x: View, rank: int) -> View:
        """Undoes the permutation, for a tensor that broadcasts to a node of this rank."""
        if not self.order or not x.value.dim():
            return x
        for _ in range(rank - x.value.dim()):
            x = x.then(aten.unsqueeze.default, 0)
        return x.then(aten.permute.default, [self.order.index(dim) for dim in range(rank)])

    def as_input(self, x: Node, user: Node, extents: Sequence[Any]) -> tuple[View, Broadcast]:
        """`x` as an epilogue input. `user` reads it, and has this view. Raises UnsupportedError.

        `extents` are the GEMM's [batches,] M and N.
        """
        rank = value(user).dim()
        view = self.undo(View(x), rank)
        tensor, shape = view.value, self.undo(View(user), rank).value.shape
        sizes = [*[1] * (rank - tensor.dim()), *tensor.shape]
        groups = _groups(shape, extents)
        varies = [tuple(key for key, _ in groupby(not _is_one(sizes[dim]) for dim in group)) for group in groups]
        if partial := _PARTIAL.get(tuple(varies)):
            if not _has_rows(tensor, [[dim - rank for dim in groups[-1]]]):
                raise UnsupportedError(f"{x} is not row-major")
            return view, partial
        if any(len(each) > 1 for each in varies):
            raise UnsupportedError(f"{x} broadcasts over a part of M or N in a way that our kernels do not")
        broadcast = next(each for each in Broadcast if each.varies == (any(varies[-2]), any(varies[-1])))
        if broadcast is Broadcast.FULL and not _has_rows(tensor, [[dim - rank for dim in x] for x in groups[-2:]]):
            raise UnsupportedError(f"{x} is not row-major")
        return view, broadcast


def _groups(shape: Sequence[Any], extents: Sequence[Any]) -> list[list[int]]:
    """The dimensions of `shape` that make up each extent. After a reshape that mixes them, each has them all."""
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
    """Whether `x` can be viewed as a matrix with contiguous rows."""
    neighbours = [pair for group in groups for pair in pairwise(group)]
    strides = [x.stride(groups[-1][-1]), *(x.stride(outer) for outer, _ in neighbours)]
    return same_sizes(strides, [1, *(x.stride(inner) * x.shape[inner] for _, inner in neighbours)])


def _is_one(size: Any) -> bool:
    return same_sizes([size], [1])
