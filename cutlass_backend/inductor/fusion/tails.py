"""Finds the longest run of pointwise ops after one GEMM, or joining two, that is worth a kernel."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend import log
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fusion import pointwise, traffic
from cutlass_backend.inductor.fusion.frame import REARRANGEMENTS, Frame
from cutlass_backend.inductor.fusion.matmul import Matmul
from cutlass_backend.inductor.fusion.splice import Output, Splice
from cutlass_backend.inductor.fusion.translation import TooLargeError, Translation
from cutlass_backend.inductor.traced import hints, value
from cutlass_backend.inductor.views import View, same_sizes
from cutlass_backend.runtime.operands import dtype_of

_MAX_REACH = 96  # nodes
Region = Mapping[Node, Frame]  # in the graph's order


def longest(matmuls: Sequence[Matmul]) -> Splice | None:
    """Two matmuls must have the same `a`, the same recipe and the same size."""
    reach = _reach(matmuls)
    seeds = {matmul.result for matmul in matmuls}
    ends = [node for node in reach if node not in seeds and node.target not in REARRANGEMENTS]
    regions = [_leading_to(node, reach) for node in ends if value(node).dtype != torch.bool]
    found, refusal, too_large = None, None, None
    for region in sorted((region for region in regions if seeds <= region.keys()), key=len, reverse=True):
        if too_large and too_large <= region.keys():
            continue
        try:
            found = _fuse(matmuls, region)
            break
        except UnsupportedError as reason:
            refusal = f"{matmuls[0].problem} is not fused as far as {max(region)}: {reason}"
            too_large = reason.nodes if isinstance(reason, TooLargeError) else too_large
    if refusal:
        log.info(refusal)
    return found


def _reach(matmuls: Sequence[Matmul]) -> Region:
    """The nodes that an epilogue might compute: none of their operands comes of the products in any other way."""
    seeds = {matmul.result: matmul.frame for matmul in matmuls}
    reach: dict[Node, Frame] = {}
    queue, waiting, descendants = sorted(seeds), set(seeds), set(seeds)
    while waiting and len(reach) < _MAX_REACH:
        waiting.discard(node := heapq.heappop(queue))
        is_direct = all(x in reach for x in node.all_input_nodes if x in descendants)
        if frame := seeds.get(node) or (is_direct and _frame_of(node, reach)):
            reach[node] = frame
            waiting.update(user for user in node.users if pointwise.is_known(user) or user.target in REARRANGEMENTS)
        for user in node.users.keys() - descendants:
            descendants.add(user)
            heapq.heappush(queue, user)
    return reach


def _frame_of(node: Node, reach: Region) -> Frame | None:
    operands = [x for x in node.all_input_nodes if x in reach]
    if node.target in REARRANGEMENTS:
        return reach[operands[0]].after(node)
    is_elementwise = pointwise.is_known(node) and all(_are_alike(value(x), value(node)) for x in operands)
    return reach[operands[0]] if is_elementwise and len({reach[x].order for x in operands}) == 1 else None


def _are_alike(x: torch.Tensor, y: torch.Tensor) -> bool:
    """In shape and in the order of their strides, which whatever follows may count on."""

    def order(z: torch.Tensor) -> list[int]:
        sizes, strides = hints(z.shape), hints(z.stride())
        return sorted((dim for dim, size in enumerate(sizes) if size != 1), key=strides.__getitem__)

    return same_sizes(x.shape, y.shape) and order(x) == order(y)


def _leading_to(end: Node, reach: Region) -> Region:
    needed = {end}
    for node in reversed(list(reach)):
        if node in needed:
            needed.update(node.all_input_nodes)
    return {node: frame for node, frame in reach.items() if node in needed}


def _fuse(matmuls: Sequence[Matmul], region: Region) -> Splice:
    """Raises UnsupportedError with the reason."""
    first, result, seeds = matmuls[0], max(region), [matmul.result for matmul in matmuls]

    def unviewed(node: Any) -> Node:
        return node if node in seeds or node.target not in REARRANGEMENTS else unviewed(node.args[0])

    needed = [result, *(node for node in region if node is not result and not node.users.keys() <= region.keys())]
    values = list(dict.fromkeys(map(unviewed, needed)))
    if first.is_half and set(values) & set(seeds):
        raise UnsupportedError("half of the product is needed elsewhere, with the strides of the whole")
    traffic.check_stores(values[1:], region)  # first, since translating costs far more
    translation = Translation(matmuls, region, result, stored=values[1:])
    recipe = replace(first.recipe, tail=translation.tail, tail_dtype=dtype_of(value(result).dtype))
    traffic.check(recipe, result)
    fused = replace(first, recipe=recipe, operands=[*_head_operands(matmuls), *translation.inputs])
    outputs = [Output(node, values.index(unviewed(node)), region[node]) for node in needed]
    return Splice(fused, outputs, region.keys(), [*translation.visited, matmuls[-1].gemm])


def _head_operands(matmuls: Sequence[Matmul]) -> list[View]:
    head = matmuls[0].recipe.head
    weight, inputs = slice(1, 1 + head.weight_operands), slice(1 + head.weight_operands, 1 + head.operands_per_part)
    return [matmuls[0].operands[0], *(x for kind in (weight, inputs) for each in matmuls for x in each.operands[kind])]
