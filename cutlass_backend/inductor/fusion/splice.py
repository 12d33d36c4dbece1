"""Puts one `raced_mm` in the place of the nodes that it computes."""

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch._inductor.pattern_matcher import get_mutation_region_id
from torch.fx import Node, map_arg

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fusion import traffic
from cutlass_backend.inductor.fusion.frame import Frame
from cutlass_backend.inductor.fusion.matmul import Matmul
from cutlass_backend.inductor.fusion.op import raced_mm
from cutlass_backend.inductor.views import add_call, is_view

_INHERITED_META = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "original_aten", "custom")


class Output(NamedTuple):
    node: Node
    place: int  # among the op's results
    frame: Frame


class Splice:
    """Making one changes nothing, and raises UnsupportedError if the op has no kernel or no place in the graph.

    The op computes the `covered` nodes, and does the work of those that it `repeats` for itself.
    """

    def __init__(
        self, matmul: Matmul, outputs: Sequence[Output], covered: Collection[Node], repeats: Collection[Node] = ()
    ) -> None:
        self._matmul, self._outputs, self._covered = matmul, outputs, covered
        users = [user for output in outputs for user in output.node.users if user not in covered]
        self._anchor = min([max(covered), *users])
        self._hoisted = self._late_operands()
        moved = [matmul.gemm, *covered, *repeats, *self._hoisted]
        if len({get_mutation_region_id(matmul.gemm.graph, node) for node in moved}) > 1:
            raise UnsupportedError("a tensor is overwritten on the way")
        matmul.check()

    @staticmethod
    def alone(matmul: Matmul) -> "Splice":
        return Splice(matmul, [Output(matmul.result, 0, matmul.frame)], [matmul.result])

    def _late_operands(self) -> list[Node]:
        """Those that the graph computes only after the op's first result is needed."""
        pending: list[Node] = []
        shapes = [output.frame.shape for output in self._outputs]
        map_arg(
            [shapes, [(view.source, [args for _, args in view.steps]) for view in self._matmul.operands]],
            pending.append,
        )
        late = set()
        while pending:
            if (node := pending.pop()) in self._covered:
                raise UnsupportedError(f"an operand depends on {node}")
            if node >= self._anchor and node not in late:
                if not _can_move(node):
                    raise UnsupportedError(f"{node} is computed too late")
                late.add(node)
                pending += node.all_input_nodes
        return sorted(late)

    def apply(self) -> Node:
        matmul, graph = self._matmul, self._anchor.graph
        anchor = self._anchor
        for node in self._hoisted:
            if node is anchor:
                anchor = anchor.next
            else:
                anchor.prepend(node)
        with graph.inserting_before(anchor):
            operands = [view.add_to(graph) for view in matmul.operands]
            call = add_call(graph, raced_mm, operands, matmul.recipe.dumps(), matmul.was_column_major)
            call.meta.update({key: matmul.gemm.meta[key] for key in _INHERITED_META if key in matmul.gemm.meta})
            results = [add_call(graph, operator.getitem, call, place) for place in range(len(call.meta["val"]))]
            for node, place, frame in self._outputs:
                replacement = frame.apply(results[place]).add_to(graph)
                node.replace_all_uses_with(replacement, lambda user: user not in self._covered)
        _erase_unused(self._covered)
        return call


def _can_move(node: Node) -> bool:
    """Random numbers and collectives must keep their order."""
    is_size = isinstance(node.meta.get("val"), torch.SymInt) and "unbacked_bindings" not in node.meta
    is_cheap = is_view(node) or traffic.is_pointwise(node) or node.target is operator.getitem
    return node.op == "get_attr" or (node.op == "call_function" and (is_size or is_cheap))


def _erase_unused(nodes: Collection[Node]) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
