"""Follows a tensor's rows through the ops that treat each row alone, to find what depends on their order or values."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fused_op import fused_gemm
from cutlass_backend.inductor.matcher import GEMM_OPS, MatchedGemm, arguments_of, match_gemm
from cutlass_backend.inductor.views import SPLITS, View, aten, is_pointwise, same_sizes, value

_ALONG_A_DIMENSION = (*SPLITS, aten.slice.Tensor, aten.squeeze.dim, aten.unsqueeze.default)


class Rows(NamedTuple):
    nodes: set[Node]  # row i of each depends only on row i of those that were followed, and on other tensors
    exits: list[tuple[Node, Node]]  # one of `nodes`, and a user of it that is not

    def mixes_in_other_rows(self, starts: Iterable[Node]) -> bool:
        """Whether an op on the way also reads a tensor from elsewhere that varies from row to row."""
        others = [(x, node) for node in self.nodes - {*starts} for x in node.all_input_nodes if x not in self.nodes]
        tensors = [(value(x), value(node)) for x, node in others if torch.is_tensor(x.meta.get("val"))]
        return any(x.dim() == result.dim() and not same_sizes(x.shape[:1], [1]) for x, result in tensors)


def follow_rows(starts: Iterable[Node], also_keeps_rows: Callable[[Node, Node], bool] = lambda *_: False) -> Rows:
    pending = list(starts)
    rows = Rows(set(pending), [])
    while pending:
        node = pending.pop()
        for user in node.users:
            if _keeps_rows(node, user) or also_keeps_rows(node, user):
                pending += {user} - rows.nodes
                rows.nodes.add(user)
            elif user.target is not aten.sym_size.int:
                rows.exits.append((node, user))
    return rows


def only_groups_read(node: Node, offsets: View) -> bool:
    """Whether a matrix ends only in GEMMs that group its rows by these offsets, and so ignore those past the last."""
    readers = (grouped_reader(*each) for each in follow_rows([node]).exits)
    return all(reader and not reader.fused.gemm.gathered and reader.offsets == offsets for reader in readers)


def grouped_reader(node: Node, user: Node) -> MatchedGemm | None:
    """`user`, if it is a grouped GEMM that we can run, and has `node` as its `a` and as nothing else."""
    if user.target not in (*GEMM_OPS, fused_gemm):
        return None
    try:
        matched = match_gemm(user)
    except UnsupportedError:
        return None
    a, *others = matched.operands
    is_only_a = a == View(node) and all(view.source is not node for view in others)
    return matched if matched.fused.gemm.grouped and is_only_a else None


def _keeps_rows(node: Node, user: Any) -> bool:
    if user.target is operator.getitem:
        return node.target in SPLITS
    if not torch.is_tensor(node.meta.get("val")) or not (rank := value(node).dim()):
        return False
    if user.target in _ALONG_A_DIMENSION:
        return bool(arguments_of(user)["dim"] % (rank + (user.target is aten.unsqueeze.default)))
    if not is_pointwise(user) or user.is_impure() or not torch.is_tensor(user.meta.get("val")):
        return False
    return value(user).dim() == rank and same_sizes(value(user).shape[:1], value(node).shape[:1])
