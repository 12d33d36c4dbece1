"""The FX pass that brings a mixture of experts, written in torch's own ops, to the form of our grouped kernels.

It knows `_grouped_mm` on gathered rows, and a `bmm` of single rows by `weights[ids]`. Gates are fused afterwards.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import get_mutation_region_id
from torch.fx import Graph, Node

from cutlass_backend import ops
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.replacement import Output, Replacement, erase_unused, inherit_origin
from cutlass_backend.inductor.routing import Route, SortedIds, add_checked, fuse_top_k, is_call, row_indices, within
from cutlass_backend.inductor.rows import follow_rows, grouped_reader
from cutlass_backend.inductor.specs import check_activations, check_supported, log_declined, matrix, weight_layout
from cutlass_backend.inductor.views import CAST, RESHAPES, View, add_call, aten, hints, is_view, same_sizes, value
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import dtype_of
from cutlass_backend.spec import GemmSpec, Problem

_TRANSPOSE = [0, 2, 1]


def rewrite_experts(graph: Graph) -> None:
    gemms: list[Any] = graph.find_nodes(op="call_function", target=aten._grouped_mm.default)
    gemms = [gemm for gemm in gemms if grouped_reader(gemm.args[0], gemm)]
    for offsets in dict.fromkeys(gemm.args[2] for gemm in gemms):
        if sorted_ids := SortedIds.behind(offsets):
            sorted_ids.drop_unseen_masks()
            sorted_ids.replace_with_route()
    for a in dict.fromkeys(gemm.args[0] for gemm in gemms):
        _fuse_gather(a)
    _rewrite_indexed_products(graph)
    fuse_top_k(graph)


def _fuse_gather(a: Any) -> None:
    """Lets grouped GEMMs load the rows of `x[indices]` from `x`, unless something else needs the copy."""
    indices = row_indices(a)
    readers = [grouped_reader(a, user) for user in a.users if user.target is not aten.sym_size.int]
    if not indices or not all(readers) or value(indices).device != value(a).device:
        return
    with a.graph.inserting_before(a):
        checked = add_checked(indices, a.args[0])
    for matched in filter(None, readers):
        if matched.node.target is aten._grouped_mm.default:
            fused = replace(matched.fused, gemm=matched.fused.gemm.replace(gathered=True))
            whole = replace(matched, fused=fused, operands=[View(a.args[0]), *matched.operands[1:], View(checked)])
            with suppress(UnsupportedError):
                Replacement(whole, [Output(matched.node, 0, matched.result_view)], [matched.node], [a]).apply()
    erase_unused([checked])


def keep_operand_layouts(graph: Graph) -> None:
    """Inductor would store a transposed operand of `_grouped_mm` by rows, if it has yet to compute it.

    In a weight's gradient no kernel of ours takes that layout, and ATen's refuses it unless the rows are aligned.
    """
    for gemm in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        operands: list[Any] = list(gemm.args[:2])
        for place, x in enumerate(operands):
            step, *pitch = strides = list(value(x).stride())
            if len(pitch) == 1 and all(isinstance(x, int) for x in strides) and step == 1 and not _is_stored(x):
                with graph.inserting_before(gemm):
                    gemm.update_arg(place, add_call(graph, force_stride_order, x, strides))


class _IndexedProduct(NamedTuple):
    """`result[i] = x[i] @ b[ids[i]]`, where `x` and `result` have one more dimension, `unit`, of size one."""

    gather: Any  # `weights[ids]`
    b: View  # [experts, K, N]
    x: Any
    result: Node
    unit: int

    @staticmethod
    def after(gather: Any) -> "_IndexedProduct | None":
        """Only for weights that are in memory. Inductor would compute others just for the experts that are picked."""
        if not row_indices(gather) or value(gather).dim() != 3 or not _is_stored(gather.args[0]):
            return None
        weights, b = gather, View(gather.args[0])
        if is_call(user := _only_user(gather), aten.permute.default) and list(user.args[1]) == _TRANSPOSE:
            weights, b = user, b.then(aten.permute.default, _TRANSPOSE)
        while is_call(user := _only_user(weights), aten.expand.default, *RESHAPES):  # as `matmul` leaves them
            if not same_sizes(value(user).shape, value(weights).shape):
                return None
            weights = user
        if not (found := _bmm_of(weights)):
            return None
        left, right, result = found
        if left is not weights and same_sizes(value(left).shape[1:2], [1]):
            return _IndexedProduct(gather, b, left, result, 1)
        if right is not weights and same_sizes(value(right).shape[2:], [1]):
            return _IndexedProduct(gather, b.then(aten.permute.default, _TRANSPOSE), right, result, 2)
        return None

    def spec(self) -> GemmSpec:
        """Raises UnsupportedError."""
        b, ids = self.b.value, self.gather.args[1][0]
        check_activations(b)
        if not isinstance(b.shape[0], int) or value(ids).device != b.device:
            raise UnsupportedError("the number of weights is symbolic, or their indices are on another device")
        self.check_unchanged_since(self.gather)
        spec = GemmSpec(dtype_of(b.dtype), b_layout=weight_layout(matrix(b)), grouped=True, gathered=True)
        m, groups, k, n = hints([*value(ids).shape, *b.shape])
        check_supported(spec, Problem(m, n, k, groups), gpu_of(b.device))
        return spec

    def check_unchanged_since(self, node: Node) -> None:
        if get_mutation_region_id(node.graph, node) != get_mutation_region_id(node.graph, self.result):
            raise UnsupportedError("a tensor is overwritten on the way")

    def add_tokens(self) -> tuple[Node, int]:
        """A matrix, and how often in a row `x` repeats each of its rows."""
        x = self.x
        is_unsqueezed = is_call(x, aten.unsqueeze.default) and x.args[1] % 3 == self.unit
        rows = x.args[0] if is_unsqueezed else add_call(x.graph, aten.squeeze.dim, x, self.unit)
        steps: list[Any] = [rows]
        for expected in (RESHAPES, [aten.clone.default], [aten.expand.default], [aten.unsqueeze.default]):
            if not is_call(steps[-1], *expected):
                return rows, 1
            steps.append(steps[-1].args[0])
        *_, expanded, unsqueezed, tokens = steps
        if value(tokens).dim() == 2 and value(expanded).dim() == 3 and unsqueezed.args[1] % 3 == 1:
            (count, k), top_k = value(tokens).shape, value(expanded).shape[1]
            if isinstance(top_k, int) and same_sizes(value(rows).shape, [count * top_k, k]):
                with suppress(UnsupportedError):
                    self.check_unchanged_since(unsqueezed)
                    return tokens, top_k
        return rows, 1


def _rewrite_indexed_products(graph: Graph) -> None:
    """Sorts the rows by expert, multiplies each expert's by its weight where that is stored, and undoes the sort."""
    routes: dict[tuple[Node, int, int], dict[int, Route]] = {}
    unsorts: dict[Node, dict[int, Route]] = {}
    for gather in graph.find_nodes(op="call_function", target=aten.index.Tensor):
        if not (product := _IndexedProduct.after(gather)):
            continue
        try:
            spec = product.spec()
        except UnsupportedError as reason:
            log_declined("indexed bmm", [value(product.x), product.b.value], reason)
            continue
        key = gather.args[1][0], product.b.value.shape[0], get_mutation_region_id(graph, gather)
        by_top_k = routes.setdefault(key, {})
        unsorts[_replace_product(product, spec, by_top_k)] = by_top_k
    for unsort, by_top_k in unsorts.items():
        if 1 in by_top_k:
            _stay_sorted(unsort, by_top_k[1].tokens)
    erase_unused([node for by_top_k in routes.values() for route in by_top_k.values() for node in route])


def _replace_product(product: _IndexedProduct, spec: GemmSpec, routes: dict[int, Route]) -> Node:
    """Returns the node that undoes the sort. `routes` has the sorts of these ids so far, by `top_k`."""
    graph, (weights, (ids,)), experts = product.result.graph, product.gather.args, product.b.value.shape[0]
    with graph.inserting_before(product.result):
        a, top_k = product.add_tokens()
    if top_k not in routes:
        with graph.inserting_before(product.gather):  # the gathers come in the graph's order
            routes[top_k] = Route.add(within(ids, experts) or add_checked(ids, weights), experts, top_k)
    first = next(iter(routes.values()))
    with graph.inserting_before(product.result):
        tensors = [a, product.b.add_to(graph), first.ends, routes[top_k].tokens]
        inherit_origin(gemm := add_call(graph, ops.gemm, tensors, ops.dumps(spec)), product.result)
        unsort = add_call(graph, aten.index.Tensor, gemm, [first.rows])
        result = add_call(graph, aten.unsqueeze.default, unsort, product.unit)
    product.result.replace_all_uses_with(result)
    views = [x for x in result.users if is_call(x, aten.squeeze.dim, *RESHAPES)]
    for view in views:
        if same_sizes(value(view).shape, value(unsort).shape):
            view.replace_all_uses_with(unsort)
    erase_unused([product.result, *views])
    return unsort


def _stay_sorted(unsort: Any, order: Node) -> None:
    """Leaves the rows sorted between two GEMMs, if the ops between them treat all rows alike."""
    rows = follow_rows([unsort])
    readers = [grouped_reader(*each) for each in rows.exits]
    if not all(x and x.node.target is ops.gemm and x.row_operands[-1] == View(order) for x in readers):
        return
    if rows.mixes_in_other_rows([unsort]):
        return
    for reader in filter(None, readers):
        tensors = [view.source for view in reader.operands[:-1]]
        reader.node.args = tensors, ops.dumps(reader.fused.gemm.replace(gathered=False))
    unsort.replace_all_uses_with(unsort.args[0])
    erase_unused([unsort])


def _bmm_of(operand: Node) -> tuple[Any, Any, Node] | None:
    """The operands and result of the `bmm` that is a node's only user.

    Under coordinate descent, Inductor has written it as `(a.unsqueeze(-1) * b.unsqueeze(1)).sum(2)` in fp32.
    """
    steps = [_only_user(operand)]
    if is_call(steps[0], aten.bmm.default):
        return *steps[0].args, steps[0]
    for expected in (CAST, aten.unsqueeze.default, aten.mul.Tensor, aten.sum.dim_IntList):
        if not is_call(steps[-1], expected):
            return None
        steps.append(_only_user(steps[-1]))
    *_, product, total, result = steps
    if not is_call(result, CAST) or total.args[1:] != ([2],) or total.kwargs:
        return None
    left, right = (_before_widening(x, dim) for x, dim in zip(product.args, (3, 1), strict=True))
    if not (left and right) or len({value(x).dtype for x in (left, right, result)}) > 1:
        return None
    return (left, right, result) if same_sizes(value(left).shape[::2], value(right).shape[:2]) else None


def _before_widening(node: Any, dim: int) -> Node | None:
    """`x`, if the node is `x.float().unsqueeze(dim)` of a batch of matrices."""
    if not is_call(node, aten.unsqueeze.default) or value(node).dim() != 4 or node.args[1] % 4 != dim:
        return None
    return node.args[0].args[0] if is_call(node.args[0], CAST) and value(node).dtype == torch.float32 else None


def _only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_stored(node: Any) -> bool:
    return _is_stored(node.args[0]) if is_view(node) else View(node).is_stored
