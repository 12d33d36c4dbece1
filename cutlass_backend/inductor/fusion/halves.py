"""Reads a product that is only ever used as two halves as two products, each with views of its operands."""

import operator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from cutlass_backend.inductor.fusion.frame import Frame
from cutlass_backend.inductor.fusion.matmul import Matmul
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import RESHAPES, View, aten, same_sizes

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_WIDTH_UNIT = 16  # so that the second half of every operand is aligned


def of(matmul: Matmul) -> list[Matmul]:
    """Both, or none."""
    spec, n = matmul.recipe.spec, matmul.extents[-1]
    if spec.sparse or spec.gated or spec.epilogue.stores or matmul.frame.order:
        return []
    if not isinstance(n, int) or n % (2 * _WIDTH_UNIT):
        return []
    whole: Any = matmul.result
    shape = matmul.frame.shape
    while len(whole.users) == 1 and (user := next(iter(whole.users))).target in RESHAPES:
        whole, shape = user, user.args[1]
    pieces = _pieces(whole, n)
    tail_inputs = zip(reversed(matmul.operands), reversed(matmul.recipe.tail.inputs), strict=False)
    if not pieces or not all(_has_width(view, n) for view, x in tail_inputs if x.broadcast.varies[1]):
        return []

    def half(piece: Node, start: int) -> Matmul:
        a, *rest = matmul.operands
        operands = [x.then(aten.slice.Tensor, -1, start, start + n // 2) if _has_width(x, n) else x for x in rest]
        frame = Frame(shape and (*shape[:-1], n // 2))
        return replace(matmul, operands=[a, *operands], result=piece, frame=frame, is_half=True)

    return [half(pieces[0], 0), half(pieces[1], n // 2)]


def _pieces(whole: Node, n: int) -> list[Node]:
    """The nodes of its left and right half, if those are its only users."""
    users: list[Any] = list(whole.users)
    x = value(whole)
    if not same_sizes(x.shape[-1:], [n]):
        return []
    if len(users) == 1 and users[0].target in _SPLITS and len(users[0].meta["val"]) == 2:
        users = [user for user in users[0].users if user.target is operator.getitem]
    elif not all(user.target is aten.slice.Tensor for user in users):
        return []
    if len(users) != 2:
        return []
    for pieces in (users, users[::-1]):
        found = [[*y.shape, y.stride(-1), y.storage_offset() - x.storage_offset()] for y in map(value, pieces)]
        if all(same_sizes(y, [*x.shape[:-1], n // 2, 1, start]) for y, start in zip(found, (0, n // 2), strict=True)):
            return pieces
    return []


def _has_width(x: View, n: int) -> bool:
    return same_sizes(x.value.shape[-1:], [n])
