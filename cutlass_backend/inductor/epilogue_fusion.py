"""Finds the longest run of pointwise ops after a GEMM, or joining two GEMMs, that is worth fusing as an epilogue.

A fusion is worth it if it saves a pass over memory, given the kernels that Inductor generates around it anyway.
"""

import heapq
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._inductor import lowering
from torch.fx import Node

from cutlass_backend import log
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import pointwise
from cutlass_backend.inductor.fused_op import FusedSpec
from cutlass_backend.inductor.matcher import GEMM_OPS, MatchedGemm
from cutlass_backend.inductor.replacement import Output, Replacement
from cutlass_backend.inductor.rows import only_groups_read
from cutlass_backend.inductor.views import (
    REARRANGEMENTS,
    ResultView,
    View,
    aten,
    base_of,
    hints,
    is_alias,
    is_pointwise,
    same_sizes,
    value,
)
from cutlass_backend.runtime.operands import dtype_of, torch_dtype
from cutlass_backend.spec import Accumulator, Broadcast, Call, DType, Epilogue, Input, SpecialType
from cutlass_backend.spec.epilogue import MAX_INPUTS, MAX_STORES, ROUNDINGS, rounded, substitute

_MAX_REACH = 96  # the most nodes that are searched after a GEMM
Region = Mapping[Node, ResultView]  # the nodes of an epilogue, in the graph's order
_MAX_NODES = 256  # with a value counted once for each use
_MAX_DEPTH = 32  # of the ops that produce an operand and are recomputed in the epilogue
_EXTERNAL = (operator.getitem, aten.convolution.default, *GEMM_OPS)
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.var, aten.var_mean)


def longest_epilogue(matches: Sequence[MatchedGemm]) -> Replacement | None:
    """Plans the longest epilogue that is worth fusing. The two GEMMs of a gated one share `a`, spec and size."""
    reach = _reach(matches)
    seeds = {matched.result for matched in matches}
    ends = [node for node in reach if node not in seeds and node.target not in REARRANGEMENTS]
    regions = [_leading_to(node, reach) for node in ends if value(node).dtype != torch.bool]
    found, refusal, too_large = None, None, None
    for region in sorted((region for region in regions if seeds <= region.keys()), key=len, reverse=True):
        if too_large and too_large <= region.keys():
            continue
        try:
            found = _fuse(matches, region)
            break
        except UnsupportedError as reason:
            refusal = f"{matches[0].problem} is not fused as far as {max(region)}: {reason}"
            too_large = reason.nodes if isinstance(reason, _TooLargeError) else too_large
    if refusal:
        log.info(refusal)
    return found


def _reach(matches: Sequence[MatchedGemm]) -> Region:
    """The candidates for an epilogue: pointwise ops and views that depend on the GEMMs only through such nodes."""
    seeds = {matched.result: matched.result_view for matched in matches}
    reach: dict[Node, ResultView] = {}
    queue, waiting, descendants = sorted(seeds), set(seeds), set(seeds)
    while waiting and len(reach) < _MAX_REACH:
        waiting.discard(node := heapq.heappop(queue))
        is_direct = all(x in reach for x in node.all_input_nodes if x in descendants)
        if result_view := seeds.get(node) or (is_direct and _view_of(node, reach)):
            reach[node] = result_view
            waiting.update(
                user for user in node.users if pointwise.is_translatable(user) or user.target in REARRANGEMENTS
            )
        for user in node.users.keys() - descendants:
            descendants.add(user)
            heapq.heappush(queue, user)
    return reach


def _view_of(node: Node, reach: Region) -> ResultView | None:
    operands = [x for x in node.all_input_nodes if x in reach]
    if node.target in REARRANGEMENTS:
        return reach[operands[0]].after(node)
    is_elementwise = pointwise.is_translatable(node) and all(_are_alike(value(x), value(node)) for x in operands)
    return reach[operands[0]] if is_elementwise and len({reach[x].order for x in operands}) == 1 else None


def _are_alike(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether two tensors have the same shape and order of strides, which later ops may count on."""

    def order(z: torch.Tensor) -> list[int]:
        sizes, strides = hints(z.shape), hints(z.stride())
        return sorted((dim for dim, size in enumerate(sizes) if size != 1), key=strides.__getitem__)

    return same_sizes(x.shape, y.shape) and order(x) == order(y)


def _leading_to(end: Node, reach: Region) -> Region:
    needed = {end}
    for node in reversed(list(reach)):
        if node in needed:
            needed.update(node.all_input_nodes)
    return {node: result_view for node, result_view in reach.items() if node in needed}


def _fuse(matches: Sequence[MatchedGemm], region: Region) -> Replacement:
    """Plans to fuse exactly this region. Raises UnsupportedError with the reason."""
    first, result, seeds = matches[0], max(region), [matched.result for matched in matches]

    def unviewed(node: Any) -> Node:
        return node if node in seeds or node.target not in REARRANGEMENTS else unviewed(node.args[0])

    needed = [result, *(node for node in region if node is not result and not node.users.keys() <= region.keys())]
    values = list(dict.fromkeys(map(unviewed, needed)))
    if first.is_half and set(values) & set(seeds):
        raise UnsupportedError("half of the GEMM's result is needed elsewhere, with the strides of the whole")
    _check_stores(values[1:], region)  # first, since translating costs far more
    translation = _Translation(matches, region, result, stored=values[1:])
    fused = replace(first.fused, epilogue=translation.epilogue, epilogue_dtype=dtype_of(value(result).dtype))
    _check_saves_traffic(fused, result)
    if first.offsets:
        _check_grouped(first, translation.inputs, result)
    extended = replace(first, fused=fused, operands=[*_gemm_operands(matches), *translation.inputs])
    outputs = [Output(node, values.index(unviewed(node)), region[node]) for node in needed]
    return Replacement(extended, outputs, region.keys(), [*translation.visited, matches[-1].node])


def _gemm_operands(matches: Sequence[MatchedGemm]) -> list[View]:
    first, gemm = matches[0], matches[0].fused.gemm
    weight = slice(1, 1 + gemm.weight_operands)
    own_inputs = slice(weight.stop + gemm.row_operands, 1 + gemm.operands_per_part)
    weights, inputs = ([x for each in matches for x in each.operands[kind]] for kind in (weight, own_inputs))
    return [first.operands[0], *weights, *first.row_operands, *inputs]


def _check_grouped(matched: MatchedGemm, inputs: Sequence[View], result: Node) -> None:
    """A kernel skips the rows past the last offset, to which an op such as a mask would have given values."""
    if inputs:
        raise UnsupportedError("the ops after a grouped GEMM read another tensor")
    if not (matched.fused.gemm.grouped and matched.offsets and only_groups_read(result, matched.offsets)):
        raise UnsupportedError("a later op could see the rows past the last offset")


class _TooLargeError(UnsupportedError):
    """No epilogue can hold all of `nodes`."""

    def __init__(self, reason: str, nodes: set[Node]) -> None:
        super().__init__(reason)
        self.nodes = nodes


class _Translation:
    """The epilogue that computes `result`, and the tensors that it reads. Raises UnsupportedError.

    `region` holds the GEMMs' results and the nodes between those and `result`.
    """

    def __init__(
        self, matches: Sequence[MatchedGemm], region: Mapping[Node, ResultView], result: Node, stored: Sequence[Node]
    ):
        self.visited: set[Node] = set(region)
        self._matches, self._region, self._stored = matches, region, stored
        self._extents, self._device = matches[0].extents, value(result).device
        self._native = torch_dtype(matches[0].fused.gemm.out_dtype)
        self._done: dict[tuple[Node, Node], Epilogue] = {}
        self._leaves: list[tuple[View, Broadcast]] = []
        try:
            self.epilogue = _without_rounding(self._value(result), result)
        except SpecError as error:
            raise UnsupportedError(str(error)) from None

    @property
    def inputs(self) -> list[View]:
        return [view for view, _ in self._leaves]

    def _value(self, node: Node, user: Node | None = None, depth: int = 0) -> Epilogue:
        """The expression of `node`. If that is outside the region, `user` is the node inside that reads it."""
        user, depth = (node, 0) if user is None or node in self._region else (user, depth + 1)
        if (node, user) not in self._done:
            expression = self._translate(node, user, depth)
            if expression.size > _MAX_NODES:
                raise self._too_large(f"{_MAX_NODES} nodes", user)
            if node in self._stored:
                expression = expression.store(self._stored.index(node), dtype_of(value(node).dtype))
            self._done[node, user] = expression
        return self._done[node, user]

    def _too_large(self, limit: str, last: Node) -> _TooLargeError:
        return _TooLargeError(f"the epilogue would have more than {limit}", {last, *(user for _, user in self._done)})

    def _translate(self, node: Any, user: Node, depth: int) -> Epilogue:
        for index, matched in enumerate(self._matches):
            if node is matched.result:
                epilogue, dtype = (
                    substitute(matched.fused.epilogue, partial(self._adopted, index)),
                    matched.fused.epilogue_dtype,
                )
                return rounded(epilogue, dtype) if dtype else epilogue
        if node in self._region and node.target in REARRANGEMENTS:
            return self._value(node.args[0])
        if node in self._region or (depth < _MAX_DEPTH and self._is_inlined(node)):
            self.visited.add(node)
            return pointwise.translate(node, partial(self._value, user=user, depth=depth), self._native)
        return self._leaf(node, user)

    def _adopted(self, index: int, node: Epilogue) -> Epilogue:
        """Renumbers a node of an epilogue that was fused into a GEMM earlier."""
        if isinstance(node, Input):
            matched = self._matches[index]
            return self._input(matched.operands[node.index - len(matched.fused.epilogue.inputs)], node.broadcast)
        return Accumulator(index) if isinstance(node, Accumulator) else node

    def _is_inlined(self, node: Node) -> bool:
        """An operand that would not be in memory is computed in the epilogue, as Inductor would do."""
        tensors = [x.meta.get("val") for x in node.all_input_nodes]
        if not pointwise.is_translatable(node) or any(
            x.dtype not in pointwise.DTYPES for x in tensors if torch.is_tensor(x)
        ):
            return False
        return pointwise.is_free(node) or not _is_written(node, self._region)

    def _leaf(self, node: Node, user: Node) -> Epilogue:
        x = node.meta.get("val")
        if not isinstance(x, torch.Tensor) or x.dtype not in pointwise.DTYPES or x.device != self._device:
            raise UnsupportedError(f"{node} is not a tensor of floats or bools on the same device")
        view, broadcast = self._region[user].as_input(node, user, self._extents)
        if broadcast is Broadcast.FULL and not _is_written(node, self._region):
            raise UnsupportedError(f"{node} would be written to memory just to be read here")
        if len(self._leaves) == MAX_INPUTS and (view, broadcast) not in self._leaves:
            raise self._too_large(f"{MAX_INPUTS} inputs", user)
        return self._input(view, broadcast)

    def _input(self, view: View, broadcast: Broadcast) -> Epilogue:
        if (view, broadcast) not in self._leaves:
            self._leaves.append((view, broadcast))
        dtype: DType | SpecialType = SpecialType.BOOL if view.value.dtype == torch.bool else dtype_of(view.value.dtype)
        return Input(self._leaves.index((view, broadcast)), broadcast, dtype)


def _without_rounding(expression: Epilogue, node: Node) -> Epilogue:
    """Drops a final rounding to the result's dtype, which the kernel's store does anyway."""
    if isinstance(expression, Call) and expression.function == ROUNDINGS.get(dtype_of(value(node).dtype)):
        return expression.operands[0]
    return expression


def _check_stores(stores: Sequence[Node], region: Collection[Node]) -> None:
    """Raises UnsupportedError unless the epilogue should also store these intermediates."""
    if len(stores) > MAX_STORES:
        raise UnsupportedError(f"more than {MAX_STORES} intermediates are needed elsewhere")
    for readers in (list(_consumers(store, region)) for store in stores):
        if all(map(_is_generated, readers)) and any(map(is_pointwise, readers)):
            raise UnsupportedError("Inductor folds it into the pointwise kernel that reads an intermediate")


def _check_saves_traffic(fused: FusedSpec, result: Node) -> None:
    """Raises UnsupportedError if Inductor would move less memory by fusing the ops into its next kernel."""
    gemm_bytes = fused.gemm.out_dtype.bytes * (1 + fused.spec.gated)
    if fused.dtype.bytes > fused.gemm.out_dtype.bytes and all(map(_is_generated, _consumers(result))):
        raise UnsupportedError("Inductor's next kernel would have more to read")
    if fused.is_bias or not _ends_in_reduction(result):
        return
    full_inputs = sum(x.dtype.bytes for x in fused.epilogue.inputs if x.broadcast is Broadcast.FULL)
    if fused.spec.gated or fused.dtype.bytes + full_inputs < gemm_bytes:
        return
    raise UnsupportedError("Inductor folds it into the reduction that follows")


def is_in_memory(node: Node) -> bool:
    """Whether it is an input of the graph, or comes from a kernel that Inductor does not generate."""
    node = base_of(node)
    return node.op != "call_function" or node.target in _EXTERNAL or node.target in lowering.fallbacks


def _is_written(node: Node, region: Collection[Node]) -> bool:
    """Whether an operand is likely to be in memory, whatever becomes of the region that reads it."""
    if is_in_memory(node):
        return True
    readers = list(_consumers(base_of(node), region))
    return not all(map(_is_generated, readers)) or _reach_reduction(readers, region)  # as for a residual stream


def _consumers(node: Node, ignored: Collection[Node] = ()) -> Iterator[Node]:
    """The users of a node, and those of its views."""
    for user in node.users:
        if is_alias(user):
            yield from _consumers(user, ignored)
        elif user not in ignored:
            yield user


def _ends_in_reduction(node: Node) -> bool:
    """Whether a node feeds a norm or a softmax, and nothing that needs it in memory."""
    readers = [user for user in _consumers(node) if user.op != "output"]
    return all(map(_is_generated, readers)) and _reach_reduction(readers)


def _reach_reduction(nodes: Sequence[Node], ignored: Collection[Node] = ()) -> bool:
    """Whether these nodes lead to a reduction along rows, through pointwise ops only."""
    pending, seen = list(nodes), set(nodes)
    while pending:
        if _reduces_rows(node := pending.pop()):
            return True
        users = set(_consumers(node, ignored)) - seen if is_pointwise(node) else set()
        seen |= users
        pending += users
    return False


def _reduces_rows(node: Any) -> bool:
    if not _is_reduction(node):
        return False
    dims = node.args[1] if len(node.args) > 1 else None
    dims = [dims] if isinstance(dims, int) else dims
    return not isinstance(dims, list | tuple) or not dims or -1 in dims or value(node.args[0]).dim() - 1 in dims


def _is_reduction(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _REDUCTIONS


def _is_generated(node: Node) -> bool:
    return is_pointwise(node) or _is_reduction(node)
