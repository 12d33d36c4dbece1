"""Runs linears that share their input as one launch, where M is so small that each would leave the GPU half idle."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from math import gcd

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fusion import traffic
from cutlass_backend.inductor.fusion.matmul import Matmul
from cutlass_backend.inductor.fusion.op import raced_mm
from cutlass_backend.inductor.fusion.splice import Output, Splice
from cutlass_backend.inductor.views import aten, same_sizes
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, MAX_PARTS

_MAX_M = 64  # a symbolic M counts as the one that it had when the graph was traced
NEIGHBOURS = 5  # that are tried together
# Custom ops and Triton kernels that overwrite an operand come to use `as_strided` after our pass.
_COUNT_FROM_THE_BUFFERS_START = (
    *(aten.as_strided.default, aten.as_strided_scatter.default),
    *(auto_functionalized, auto_functionalized_v2, triton_kernel_wrapper_functional),
)
_MAY_RUN_IN_PLACE = (
    *(aten.index_put.default, aten._unsafe_index_put.default),
    *(aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default),
)


def can_join(matmul: Matmul) -> bool:
    spec, n = matmul.recipe.spec, matmul.extents[-1]
    if matmul.problem.m > _MAX_M or spec.batched or spec.gated or spec.epilogue.stores or matmul.was_column_major:
        return False
    is_aligned = isinstance(n, int) and n * spec.out_dtype.bytes % ALIGNMENT_BYTES == 0
    return is_aligned and not _needs_its_strides(matmul.result, is_one_row=same_sizes(matmul.extents[:1], [1]))


def joined(matmuls: Sequence[Matmul]) -> Splice | None:
    """The first with as many of the others as one kernel takes. All have the same `a` and recipe."""
    for group in _groups(matmuls):
        widths = [matmul.problem.n for matmul in group]
        recipe = replace(group[0].recipe, parts=tuple(width // gcd(*widths) for width in widths))
        operands = [group[0].operands[0], *(view for matmul in group for view in matmul.operands[1:])]
        outputs = [Output(matmul.result, place, matmul.frame) for place, matmul in enumerate(group)]
        with suppress(UnsupportedError):
            whole = replace(group[0], recipe=recipe, operands=operands)
            return Splice(whole, outputs, [x.result for x in group], [x.gemm for x in group])
    return None


def _groups(matmuls: Sequence[Matmul]) -> Iterator[list[Matmul]]:
    """Each has its widest first, so that the order in which the graph has them makes no other kernel."""
    for count in range(MAX_PARTS - 1, 0, -1):
        for others in combinations(matmuls[1:NEIGHBOURS], count):
            yield sorted([matmuls[0], *others], key=lambda matmul: -matmul.problem.n)


def _needs_its_strides(node: Node, is_one_row: bool) -> bool:
    """A part is a slice of a wider matrix. Inductor would hand that to the caller as it is, or copy it for an op."""

    def needs(user: Node) -> bool:
        if user.target in _COUNT_FROM_THE_BUFFERS_START:
            return True
        if traffic.is_alias(user) or (user.target in _MAY_RUN_IN_PLACE and user.args[0] is node):
            return _needs_its_strides(user, is_one_row)
        return not (is_one_row or _takes_any_strides(user))

    return any(map(needs, node.users))


def _takes_any_strides(node: Node) -> bool:
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return node.target is raced_mm or (is_op and getattr(node.target, "namespace", None) in ("aten", "prims"))
