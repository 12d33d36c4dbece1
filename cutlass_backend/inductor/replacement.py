"""Replaces nodes with one `fused_gemm`, without making a cycle or moving anything across a mutation."""

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch._inductor.pattern_matcher import get_mutation_region_id
from torch.fx import Node, map_arg

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fused_op import fused_gemm
from cutlass_backend.inductor.matcher import MatchedGemm
from cutlass_backend.inductor.views import ResultView, add_call, is_pointwise, is_view

_INHERITED_META = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "original_aten", "custom")


class Output(NamedTuple):
    node: Node
    place: int  # the index among the op's results
    result_view: ResultView


class Replacement:
    """A planned rewrite. The constructor raises UnsupportedError if the op has no kernel or no place in the graph.

    The op replaces the `covered` nodes. It also recomputes those in `repeats`, which stay if others use them.
    """

    def __init__(
        self, matched: MatchedGemm, outputs: Sequence[Output], covered: Collection[Node], repeats: Collection[Node] = ()
    ) -> None:
        self._matched, self._outputs, self._covered = matched, outputs, covered
        users = [user for output in outputs for user in output.node.users if user not in covered]
        self._anchor = min([max(covered), *users])
        self._hoisted = self._late_operands()
        moved = [matched.node, *covered, *repeats, *self._hoisted]
        if len({get_mutation_region_id(matched.node.graph, node) for node in moved}) > 1:
            raise UnsupportedError("a tensor is overwritten on the way")
        matched.check()

    @staticmethod
    def alone(matched: MatchedGemm) -> "Replacement":
        return Replacement(matched, [Output(matched.result, 0, matched.result_view)], [matched.result])

    def _late_operands(self) -> list[Node]:
        """The operands that the graph computes only after the op's first result is needed, and that must move up."""
        pending: list[Node] = []
        shapes = [output.result_view.shape for output in self._outputs]
        map_arg(
            [shapes, [(view.source, [args for _, args in view.steps]) for view in self._matched.operands]],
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
        matched, graph = self._matched, self._anchor.graph
        anchor = self._anchor
        for node in self._hoisted:
            if node is anchor:
                anchor = anchor.next
            else:
                anchor.prepend(node)
        with graph.inserting_before(anchor):
            operands = [view.add_to(graph) for view in matched.operands]
            call = add_call(graph, fused_gemm, operands, matched.fused.dumps(), matched.was_column_major)
            inherit_origin(call, matched.node)
            results = [add_call(graph, operator.getitem, call, place) for place in range(len(call.meta["val"]))]
            for node, place, result_view in self._outputs:
                new = result_view.apply(results[place]).add_to(graph)
                node.replace_all_uses_with(new, lambda user: user not in self._covered)
        erase_unused(self._covered)
        return call


def inherit_origin(new: Node, old: Node) -> None:
    new.meta.update({key: old.meta[key] for key in _INHERITED_META if key in old.meta})


def _can_move(node: Node) -> bool:
    """Random numbers and collectives must keep their order."""
    is_size = isinstance(node.meta.get("val"), torch.SymInt) and "unbacked_bindings" not in node.meta
    is_cheap = is_view(node) or is_pointwise(node) or node.target is operator.getitem
    return node.op == "get_attr" or (node.op == "call_function" and (is_size or is_cheap))


def erase_unused(nodes: Collection[Node]) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
