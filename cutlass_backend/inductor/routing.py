"""Reads and writes the nodes that route a mixture of experts' rows: expert ids, their sort, and indices of rows."""

import operator
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, cast

import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import sizes
from cutlass_backend.inductor.matcher import arguments_of
from cutlass_backend.inductor.replacement import erase_unused
from cutlass_backend.inductor.rows import follow_rows, only_groups_read
from cutlass_backend.inductor.views import CAST, RESHAPES, View, add_call, aten, same_sizes, value
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.weights import routing

_ROUTE = torch.ops.cutlass_backend.route.default
_ROUTE_TOP_K = torch.ops.cutlass_backend.route_top_k.default
_CLAMPS = {aten.clamp_min.default: max, aten.clamp_max.default: min}
_EMPTY = (aten.empty.memory_format, aten.empty_strided.default)


class Route(NamedTuple):
    """The results of our op that sorts pairs of a token and an expert. All are int32 vectors."""

    ends: Node  # where each expert's rows end
    tokens: Node  # each sorted row's token
    rows: Node  # each pair's sorted row

    @staticmethod
    def add(ids: Node, experts: int, top_k: int) -> "Route":
        """Sorts ids that are all in range. The sort is stable, so `top_k` changes only `tokens`."""
        graph = ids.graph
        call = add_call(graph, _ROUTE, add_call(graph, aten.reshape.default, ids, [-1, top_k]), experts)
        ends, tokens, rows = (add_call(graph, operator.getitem, call, place) for place in range(3))
        return Route(ends, tokens, add_call(graph, aten.reshape.default, rows, [-1]))


def is_call(node: Any, *ops: Any) -> bool:
    return isinstance(node, Node) and node.target in ops


def row_indices(node: Any) -> Node | None:
    """`indices`, if the node is `x[indices]` with a vector of integers."""
    if not is_call(node, aten.index.Tensor) or len(node.args[1]) != 1:
        return None
    (indices,) = node.args[1]
    return indices if value(indices).dim() == 1 and value(indices).dtype in (torch.int32, torch.int64) else None


def add_checked(indices: Any, x: Node) -> Node:
    """Indices of the rows of `x`, in int32 and in range. As in torch, a negative one wraps and a bad one asserts."""
    graph, count = indices.graph, value(x).shape[0]
    tokens = indices.args[0] if is_call(indices, CAST) else indices
    if _is_result(tokens, 1, _ROUTE) and same_sizes(value(tokens.args[0].args[0]).shape[:1], [count]):
        return cast(Node, tokens)
    length = sizes.read(x, 0)
    options = {"start": 0, "step": 1, "dtype": torch.int32, "device": value(x).device, "requires_grad": False}
    return add_call(
        graph, aten.index.Tensor, add_call(graph, torch.ops.prims.iota.default, length, **options), [indices]
    )


def within(ids: Any, experts: int) -> Node | None:
    """The ids, without clamps that change nothing, if the graph proves that each is an expert's."""
    low, high = _limits(ids)
    while is_call(ids, *_CLAMPS) and _limits(ids.args[0]) == _limits(ids):
        ids = ids.args[0]
    return ids if low >= 0 and high < experts else None


def _limits(node: Any) -> tuple[float, float]:
    if is_call(node, *RESHAPES, aten.clone.default):
        return _limits(node.args[0])
    if is_call(node, *_CLAMPS) and isinstance(bound := node.args[1], int):
        low, high = (_CLAMPS[node.target](limit, bound) for limit in _limits(node.args[0]))
        return low, high
    if is_call(node, aten.cat.default):  # Inductor may write a small `topk` as one `argmax` after another
        lows, highs = zip(*map(_limits, node.args[0]), strict=True)
        return min(lows), max(highs)
    if is_call(node, aten.argmax.default) or _is_result(node, 1, aten.topk.default):
        given = arguments_of(node.args[0] if node.target is operator.getitem else node)
        shape, dim = value(given["self"]).shape, given["dim"]
        if shape and dim is not None and isinstance(shape[dim], int):
            return 0, shape[dim] - 1
    return -inf, inf


def _is_result(node: Any, place: int, op: Any) -> bool:
    return is_call(node, operator.getitem) and node.args[1] == place and is_call(node.args[0], op)


def fuse_top_k(graph: Graph) -> None:
    """Merges a router's `topk` with the sort of its ids. At a few tokens, ATen's takes as long as a GEMM of experts."""
    routes: list[Any] = [] if V.aot_compilation else graph.find_nodes(op="call_function", target=_ROUTE)
    for route in routes:
        if not (top := _top_k_behind(route)):
            continue
        with graph.inserting_before(top):
            given = arguments_of(top)
            fused = add_call(graph, _ROUTE_TOP_K, given["self"], given["k"], value(route.args[0]).shape[1])
            results = [add_call(graph, operator.getitem, fused, place) for place in range(5)]
        old = {user: user.args[1] + first for call, first in [(top, 0), (route, 2)] for user in call.users}
        for node, place in old.items():
            node.replace_all_uses_with(results[place])
        erase_unused([*old, *results])


def _top_k_behind(route: Any) -> Any:
    """The `topk` whose indices a route sorts, if our kernel can run it."""
    ids, experts = route.args
    while is_call(ids, *RESHAPES, aten.clone.default, *_CLAMPS) and _limits(ids.args[0]) == _limits(ids):
        ids = ids.args[0]
    # In training, the backward pass may run ATen's again, which puts ties in another order.
    if not _is_result(ids, 1, aten.topk.default) or "partitioner_tag" in ids.args[0].meta:
        return None
    given, width = arguments_of(ids.args[0]), value(route.args[0]).shape[1]
    scores, k = value(given["self"]), given["k"]
    if scores.dim() != 2 or not all(isinstance(x, int) for x in (scores.shape[1], k, width)):
        return None
    is_usual = given["largest"] and given["dim"] % 2 and scores.is_floating_point() and scores.itemsize in (2, 4)
    fits = scores.shape[1] == experts <= routing.MAX_PICKED_FROM and 0 < k <= routing.MAX_PICKED and width in (1, k)
    with suppress(UnsupportedError):
        gpu_of(scores.device)  # a CPU keeps ATen's, which breaks ties otherwise
        return ids.args[0] if is_usual and fits and value(ids).is_contiguous() else None
    return None


class SortedIds(NamedTuple):
    """`values, order = ids.sort()` and `offsets = values.histc(experts, 0, experts - 1).cumsum(0)`."""

    values: Any
    offsets: Node
    experts: int

    @staticmethod
    def behind(offsets: Any) -> "SortedIds | None":
        if not is_call(offsets, aten.cumsum.default) or not is_call(offsets.args[0], aten.histc.default):
            return None
        values, experts, low, high = arguments_of(offsets.args[0]).values()
        if is_call(values, CAST) and value(values).dtype in (torch.int32, torch.float32):
            values = values.args[0]
        if not _is_result(values, 0, aten.sort.default) or arguments_of(values.args[0])["descending"]:
            return None
        is_vector = value(values).dim() == 1 and value(values).dtype in (torch.int32, torch.int64)
        has_a_bin_each = isinstance(experts, int) and experts > 1 and (low, high) == (0, experts - 1)
        return SortedIds(values, offsets, experts) if is_vector and has_a_bin_each else None

    def drop_unseen_masks(self) -> None:
        """`values >= experts` holds only past the last offset, so masking by it does nothing for a grouped GEMM.

        For ids that are known to be in range, it does nothing at all.
        """
        are_in_range = within(self.values.args[0].args[0], self.experts) is not None
        tests = [x for x in self.values.users if is_call(x, aten.ge.Scalar) and x.args[1] == self.experts]
        columns = [x for test in tests for x in test.users if is_call(x, aten.unsqueeze.default) and x.args[1] % 2]
        masks: list[Any] = [x for column in columns for x in column.users if is_call(x, aten.where.self)]
        for mask in masks:
            condition, _, kept = mask.args
            if condition not in columns or not same_sizes(value(mask).shape[:-1], value(self.values).shape):
                continue
            if _are_interchangeable(mask, kept) and (are_in_range or only_groups_read(mask, View(self.offsets))):
                mask.replace_all_uses_with(kept)
                erase_unused([mask])

    def replace_with_route(self) -> None:
        """Sorts and counts in one kernel, and undoes the sort by a gather, which fuses into the sum that follows."""
        sort = self.values.args[0]
        graph, orders = sort.graph, [x for x in sort.users if x is not self.values]
        ids = within(sort.args[0], self.experts)
        if not ids or len(orders) != 1 or not _is_result(order := orders[0], 1, aten.sort.default):
            return
        unsorts: list[Any] = [x for x in order.users if _is_unsort(x, order)]
        if not self._is_order_unseen(order, unsorts):
            return
        with graph.inserting_before(sort):
            route = Route.add(ids, self.experts, 1)  # whose tokens are then the pairs themselves
            new = {self.offsets: route.ends, self.values: add_call(graph, aten.index.Tensor, ids, [route.tokens])}
            new[order] = add_call(graph, CAST, route.tokens, torch.int64)
        for unsort in unsorts:
            with graph.inserting_before(unsort):
                new[unsort] = add_call(graph, aten.index.Tensor, unsort.args[2], [route.rows])
        for old, node in new.items():
            old.replace_all_uses_with(node)
        erase_unused([*new, *new.values(), *route])

    def _is_order_unseen(self, order: Node, unsorts: list[Any]) -> bool:
        """Whether no sorted row outlives the sort's undoing. A backward pass might sort again, with other ties."""

        def keeps_rows(node: Node, user: Node) -> bool:
            is_gemm = is_call(user, aten._grouped_mm.default) and user.args[2:3] == (self.offsets,)
            return row_indices(user) is node or (is_gemm and user.args[0] is node and value(user).dim() == 2)

        rows = follow_rows([self.values, order], keeps_rows)
        inverses = [x for x in unsorts if x.args[2] not in rows.nodes]
        gathers = {user for _, user in rows.exits if row_indices(user) in inverses}
        are_undone = all(
            user in gathers or user in unsorts or is_call(user, aten.histc.default) for _, user in rows.exits
        )
        return are_undone and all(inverse.users.keys() <= gathers for inverse in inverses)


def _is_unsort(node: Any, order: Node) -> bool:
    """Whether it is `empty[order] = x`, which fills all of `empty`."""
    if not is_call(node, aten.index_put.default) or arguments_of(node)["accumulate"]:
        return False
    target, indices, x = node.args[:3]
    is_whole = list(indices) == [order] and same_sizes(value(node).shape[:1], value(order).shape)
    return is_whole and is_call(target, *_EMPTY) and _are_interchangeable(node, x)


def _are_interchangeable(first: Node, second: Node) -> bool:
    x, y = value(first), value(second)
    return (x.dtype, x.device) == (y.dtype, y.device) and same_sizes([*x.shape, *x.stride()], [*y.shape, *y.stride()])
