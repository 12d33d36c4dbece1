"""Reads what a `SparseSemiStructuredTensorCUTLASS` leaves in a graph.

For a linear layer, torch pads `x` to a multiple of 8 rows, computes `weight @ x.T`, and cuts and transposes the result.
Releases that wrap those steps in `semi_structured::cutlass_mm` take that op apart again while they trace.
"""

from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import traced
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import View, aten, is_view, same_sizes

OPS = [aten._sparse_semi_structured_mm.default, aten._sparse_semi_structured_addmm.default]
_VALUES_PER_META = 8  # of those that are kept, in one int16


def check(values: torch.Tensor, meta: torch.Tensor, dense: Node) -> None:
    """Raises UnsupportedError with the reason."""
    traced.check_activations(value(dense))
    if values.dtype != value(dense).dtype:
        raise UnsupportedError("the operands differ in dtype")
    (n, kept), described = traced.hints(values.shape), traced.hints([*meta.shape, *meta.stride()])
    if meta.dtype != torch.int16 or described != [n, kept // _VALUES_PER_META, kept // _VALUES_PER_META, 1]:
        raise UnsupportedError("the metadata is not a contiguous int16 [N, K / 16]")
    # One that the graph computes can be written in either order, but an input would take a transposing copy.
    if _is_input(dense) and traced.hints(value(dense).stride())[0] != 1:
        raise UnsupportedError("the dense operand is not contiguous along K")


def as_linear(gemm: Any) -> tuple[View, Node, bool]:
    """The [M, K] activations, the last node that their product stands for, and whether that node is [N, M].

    Our kernels take any M and write [M, N], so this takes in as many of torch's steps as nothing else looks at.
    """
    dense = gemm.args[-1]
    a = View(dense.args[0]) if _is_transpose(dense) else View(dense).then(aten.permute.default, [1, 0])
    unpadded = _without_padding(a)
    n = value(gemm).shape[0]
    longest = a, gemm, True
    node, is_transposed = gemm, True
    while len(node.users) == 1 and _keeps_a_corner(node := next(iter(node.users))):
        is_transposed ^= _is_transpose(node)
        shape = value(node).shape[:: -1 if is_transposed else 1]
        for rows in (a, unpadded):
            if same_sizes(shape, [rows.value.shape[0], n]):
                longest = rows, node, is_transposed
    return longest


def _without_padding(a: View) -> View:
    if a.steps or a.source.target is not aten.constant_pad_nd.default:
        return a
    pad: Any = a.source
    x, padding = pad.args[:2]
    only_appends_rows = not any(padding[::2]) and same_sizes(value(x).shape[1:], a.value.shape[1:])
    return View(x) if only_appends_rows else a


def _keeps_a_corner(node: Node) -> bool:
    """Whether it is its operand's first rows and columns, perhaps transposed."""
    if node.target is aten.slice.Tensor:
        return not node.kwargs and node.args[2:3] in ((), (0,), (None,)) and node.args[4:] in ((), (1,))
    return node.target in (aten.alias.default, aten.clone.default) or _is_transpose(node)


def _is_transpose(node: Node) -> bool:
    return node.target is aten.permute.default and node.args[1] == [1, 0]


def _is_input(node: Any) -> bool:
    return _is_input(node.args[0]) if is_view(node) else node.op == "placeholder"
