"""A view of a node, which can be inspected before it is added to the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_backend.inductor.traced import value
from cutlass_backend.runtime.operands import TORCH_DTYPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default)


@dataclass(frozen=True)
class View:
    source: Node
    steps: tuple[tuple[Any, tuple[Any, ...]], ...] = ()  # each an op, and its arguments after the tensor

    @staticmethod
    def without_casts(node: Node) -> View:
        """Kernels read scales and biases in any precision, so a cast would only cost a launch."""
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
        """Whether it is in memory before the graph runs."""
        return self.source.op in ("placeholder", "get_attr")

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


def add_call(graph: Graph, op: Any, *args: Any) -> Node:
    node = graph.call_function(op, args)
    node.meta["val"] = _evaluate(op, args)
    return node


def is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def same_sizes(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(statically_known_true(x == y) for x, y in zip(these, those, strict=True))


def _evaluate(op: Any, args: tuple[Any, ...]) -> Any:
    with V.fake_mode, enable_python_dispatcher():
        return op(*map_arg(args, value))
