"""The nodes that hold a graph's symbolic sizes."""

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.views import add_call, aten, value

_SIZE = aten.sym_size.int


def read_sizes_early(graph: Graph) -> None:
    """Export reads sizes again from intermediate results. That would count as a use, and prevent their fusion."""
    earliest = _earliest(graph)
    for node in graph.find_nodes(op="call_function", target=_SIZE):
        is_checked = node.all_input_nodes[0].op == "placeholder"  # against the other inputs' sizes
        if not is_checked and _has_symbol(node) and (first := earliest[_symbol(node)]) is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def read(x: Node, dim: int) -> int | Node:
    """One size of `x`, as an op's argument. A symbolic one gets a node at the graph's insertion point."""
    size = value(x).shape[dim]
    return size if isinstance(size, int) else add_call(x.graph, _SIZE, x, dim)


def as_argument(shape: torch.Size, user: Node) -> tuple[Any, ...]:
    """A shape for a reshape that comes at `user`. Raises UnsupportedError."""
    if all(isinstance(x, int) for x in shape):
        return tuple(shape)
    known = {symbol: node for symbol, node in _earliest(user.graph).items() if node < user}
    sizes = tuple(known.get(x.node.expr, -1) if isinstance(x, torch.SymInt) else x for x in shape)
    if sizes.count(-1) > 1:
        raise UnsupportedError("the graph has no nodes for its sizes")
    return sizes


def _earliest(graph: Graph) -> dict[sympy.Expr, Node]:
    nodes = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="call_function", target=_SIZE)]
    return {_symbol(node): node for node in sorted(filter(_has_symbol, nodes), reverse=True)}


def _has_symbol(node: Node) -> bool:
    """Whether it is a symbolic size that does not depend on data."""
    size = node.meta.get("val")
    return isinstance(size, torch.SymInt) and size.node.has_hint()


def _symbol(node: Node) -> sympy.Expr:
    return node.meta["val"].node.expr
