"""Lets linears with the same input share its quantised copy. Inductor merges equal nodes only in training graphs."""

from typing import Any

import torch
from torch import fx

from cutlass_backend.ops import gemm, loads

aten = torch.ops.aten

# All that weights/activations.py traces to.
_STEPS = (
    *(aten.view, aten.reshape, aten._unsafe_view, aten.clone, aten.constant_pad_nd),
    *(aten.abs, aten.amax, aten.mul, aten.clamp_min, aten.reciprocal, aten.round),
    torch.ops.prims.convert_element_type,
)


def share_quantisers(graph: fx.Graph) -> None:
    """Merges the equal steps that lead to the activations, and their scales, of each `scaled_mm`."""
    steps: set[fx.Node] = set()
    calls: list[Any] = graph.find_nodes(op="call_function", target=gemm)
    specs = [(call.args[0], loads(call.args[1])) for call in calls]
    pending = [tensors[index] for tensors, spec in specs if spec.operands for index in (0, 1 + spec.weight_operands)]
    while pending:
        node = pending.pop()
        if isinstance(node, fx.Node) and node not in steps and getattr(node.target, "overloadpacket", None) in _STEPS:
            steps.add(node)
            pending += node.all_input_nodes

    first: dict[str, fx.Node] = {}
    for node in sorted(steps):
        twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if twin is not node:
            # An output keeps memory of its own.
            node.replace_all_uses_with(twin, lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)
