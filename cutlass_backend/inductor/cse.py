"""Common subexpression elimination for a part of a graph. Inductor runs its own only on training graphs."""

from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Node


def merge_equal_steps(results: Iterable[Any], ops: Collection[Any]) -> None:
    """Merges equal calls to these overload packets, among the unbroken chains of them that compute `results`."""
    steps: set[Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in steps and getattr(node.target, "overloadpacket", None) in ops:
            steps.add(node)
            pending += node.all_input_nodes

    first: dict[str, Node] = {}
    for node in sorted(steps):
        twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if twin is not node:
            # An output keeps memory of its own.
            node.replace_all_uses_with(twin, lambda user: user.op != "output")
            if not node.users:
                node.graph.erase_node(node)
