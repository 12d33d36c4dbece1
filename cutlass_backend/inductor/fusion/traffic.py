"""Whether a fusion saves a pass over memory, given the kernels that Inductor writes around it anyway."""

import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch._inductor import lowering
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fusion.matmul import GEMMS
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import CAST, aten, is_view
from cutlass_backend.spec import Broadcast
from cutlass_backend.spec.epilogue import MAX_STORES

_EXTERNAL = (operator.getitem, aten.convolution.default, *GEMMS)
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.var, aten.var_mean)


def check_stores(stores: Sequence[Node], region: Collection[Node]) -> None:
    """Raises UnsupportedError with the reason."""
    if len(stores) > MAX_STORES:
        raise UnsupportedError(f"more than {MAX_STORES} intermediates are needed elsewhere")
    for readers in (list(consumers(store, region)) for store in stores):
        if all(map(_is_generated, readers)) and any(map(is_pointwise, readers)):
            raise UnsupportedError("Inductor folds it into the pointwise kernel that reads an intermediate")


def check(recipe: Recipe, result: Node) -> None:
    """Raises UnsupportedError with the reason."""
    heads_bytes = recipe.head.out_dtype.bytes * (1 + recipe.spec.gated)
    if recipe.dtype.bytes > recipe.head.out_dtype.bytes and all(map(_is_generated, consumers(result))):
        raise UnsupportedError("Inductor's next kernel would have more to read")
    if recipe.is_bias or not _ends_in_reduction(result):
        return
    full_inputs = sum(x.dtype.bytes for x in recipe.tail.inputs if x.broadcast is Broadcast.FULL)
    if recipe.spec.gated or recipe.dtype.bytes + full_inputs < heads_bytes:
        return
    raise UnsupportedError("Inductor folds it into the reduction that follows")


def is_written(node: Any, region: Collection[Node]) -> bool:
    """Whether an operand is likely to be in memory, whatever becomes of the region that reads it."""
    while is_alias(node):
        node = node.args[0]
    if node.op != "call_function" or node.target in _EXTERNAL or node.target in lowering.fallbacks:
        return True
    readers = list(consumers(node, region))
    return not all(map(_is_generated, readers)) or _reach_reduction(readers, region)  # as a residual stream does


def consumers(node: Node, ignored: Collection[Node] = ()) -> Iterator[Node]:
    """Its users, and those of its views."""
    for user in node.users:
        if is_alias(user):
            yield from consumers(user, ignored)
        elif user not in ignored:
            yield user


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _ends_in_reduction(node: Node) -> bool:
    """Whether it goes into a norm or a softmax, and into nothing that must find it in memory."""
    readers = [user for user in consumers(node) if user.op != "output"]
    return all(map(_is_generated, readers)) and _reach_reduction(readers)


def _reach_reduction(nodes: Sequence[Node], ignored: Collection[Node] = ()) -> bool:
    """Along rows, and through pointwise ops."""
    pending, seen = list(nodes), set(nodes)
    while pending:
        if _reduces_rows(node := pending.pop()):
            return True
        users = set(consumers(node, ignored)) - seen if is_pointwise(node) else set()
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


def is_alias(node: Any) -> bool:
    return is_view(node.args[0] if node.target is operator.getitem else node)
