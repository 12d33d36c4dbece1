"""Finds a residual add, an RMSNorm and W8A8's quantising before a GEMM that may decode, and makes them its prologue.

That replaces a kernel of Inductor's only if the GEMM alone reads their result, and their input is in memory anyway.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from cutlass_backend.autotune import pins
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import sizes
from cutlass_backend.inductor.epilogue_fusion import is_in_memory
from cutlass_backend.inductor.fused_op import Pattern, fused_gemm
from cutlass_backend.inductor.matcher import MatchedGemm
from cutlass_backend.inductor.replacement import Output, Replacement
from cutlass_backend.inductor.views import (
    CAST,
    RESHAPES,
    ResultView,
    View,
    aten,
    is_pointwise,
    is_view,
    same_sizes,
    value,
)
from cutlass_backend.runtime.compressed import LARGEST_CODES
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import GemmSpec, NormWeight, Prologue
from cutlass_backend.spec.tensors import parts_of

_MAX_QUANTISED_M = 4  # every CTA repeats the quantising, which for more tokens costs more than a kernel of its own
_SAME_ROWS = (
    *RESHAPES,
    aten.alias.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.squeeze.dim,
    aten.unsqueeze.default,
)


class _Steps(NamedTuple):
    """The start of a prologue, with the nodes of its operands."""

    prologue: Prologue
    x: Node
    reduction: Node  # its first, on which all its later nodes depend
    weight: Node | None = None


def fused_prologue(matched: MatchedGemm) -> Replacement | None:
    """Plans the longest prologue for this GEMM, if it has one."""
    a, (*_, m, n) = matched.operands[0], matched.extents
    if a.steps or not matched.may_decode or not all(isinstance(x, int) for x in (n, a.value.shape[-1])):
        return None
    if matched.fused.gemm.operands and not (isinstance(m, int) and m <= _MAX_QUANTISED_M):
        return None
    if not isinstance(m, int) and matched.fused.pattern is not Pattern.PACKED:
        return None  # a range that ATen wins would run the norm as eager ops
    for steps in _candidates(matched):
        with suppress(UnsupportedError, SpecError):
            return _replacement(matched, steps)
    return None


def _candidates(matched: MatchedGemm) -> Iterator[_Steps]:
    """Longest first."""
    dtype, rows, quantiser = torch_dtype(matched.fused.gemm.dtype), matched.operands[0].source, None
    if matched.fused.gemm.operands:
        if not (quantiser := _read_quantiser(matched)):
            return
        rows = quantiser.x
    if norm := _read_norm(rows, dtype):
        norm = norm._replace(prologue=replace(norm.prologue, quantizes=bool(quantiser)))
        if _addends(norm.x):
            yield norm._replace(prologue=replace(norm.prologue, adds_residual=True))
        yield norm
    if quantiser and value(rows).dtype == dtype:
        yield quantiser


def _replacement(matched: MatchedGemm, steps: _Steps) -> Replacement:
    """Raises UnsupportedError or SpecError."""
    prologue, gemm = steps.prologue, matched.node
    addends = _addends(steps.x) if prologue.adds_residual else [steps.x]
    if not is_in_memory(max(addends)):
        raise UnsupportedError("Inductor fuses the prologue into the kernel that computes its input")
    shape = sizes.as_argument(matched.operands[0].value.shape, gemm)
    a, *residual = (View(x).then(aten.reshape.default, shape) for x in addends)
    fused, after_a = matched.fused.with_prologue(prologue, matched.operands[1:])
    weight = [View(steps.weight)] if steps.weight else []
    whole = replace(matched, fused=fused, operands=[a, *after_a, *weight, *residual])
    if _is_pinned_apart(matched, fused.spec):
        raise UnsupportedError("it is pinned to a choice without a prologue")

    outputs = [Output(matched.result, 0, matched.result_view)]
    if gemm.target is fused_gemm:
        outputs = [Output(user, cast(int, user.args[1]), ResultView()) for user in gemm.users]
    if prologue.adds_residual:
        as_traced = ResultView(sizes.as_argument(value(steps.x).shape, gemm))
        outputs.append(Output(steps.x, len(fused.parts) or 1, as_traced))
    return Replacement(whole, outputs, [*_own_nodes(steps, gemm), gemm, *(output.node for output in outputs)])


def _is_pinned_apart(matched: MatchedGemm, with_prologue: GemmSpec) -> bool:
    """Whether the GEMM has pins, and none that applies names the prologue."""
    is_static, arch = isinstance(matched.extents[-2], int), gpu_of(value(matched.result).device).arch
    of_shape = (pins.covering if is_static else pins.at_any_m)(matched.problem)
    own = [x for x in of_shape if x.is_for(with_prologue, arch) or x.is_for(matched.fused.spec, arch)]
    return bool(of_shape) and all(x.is_for(matched.fused.spec, arch) for x in (own[:1] if is_static else own))


def _own_nodes(steps: _Steps, gemm: Node) -> set[Node]:
    """The nodes between the prologue's operands and the GEMM. Raises UnsupportedError if its result has another use."""
    own, pending = set(), [steps.reduction]
    while pending:
        if (node := pending.pop()) is not gemm and node not in own:
            if not (is_pointwise(node) or is_view(node) or node is steps.reduction or _operands(node, aten.amax)):
                raise UnsupportedError(f"{node} also reads the prologue's result")
            own.add(node)
            pending += node.users
    pending = [x for node in own for x in node.all_input_nodes]
    while pending:
        node = pending.pop()
        if node not in (*own, steps.x, steps.weight) and node.users.keys() <= own:
            own.add(node)
            pending += node.all_input_nodes
    return own


# Reading the graph. Each of these gives None or an empty list if the nodes compute something else.


def _read_quantiser(matched: MatchedGemm) -> _Steps | None:
    """The steps of `compressed.scale_rows`, and the cast after them."""
    fused, codes = matched.fused, matched.operands[0].source
    if fused.pattern is not Pattern.PACKED or not fused.is_w8a8_linear:
        return None
    dtype = value(codes).dtype
    product = _first(codes, CAST)
    values, reciprocal = (
        _operands(_first(product, aten.round) if dtype == torch.int8 else product, aten.mul) or [None] * 2
    )
    scales = _first(reciprocal, aten.reciprocal)
    match _operands(scales, aten.clamp_min), _operands(_first(scales, aten.clamp_min), aten.mul):
        case [_, least], [largest, factor] if (least, factor) == (2.0**-126, 1 / LARGEST_CODES[dtype]):
            pass
        case _:
            return None
    inputs = chain.from_iterable(
        part.inputs[: fused.gemm_inputs] for part in parts_of(fused.spec, matched.operands[1:], 0)
    )
    token_scales = list(inputs)[:: len(fused.gemm.epilogue.inputs)]
    if any(x.steps or _unviewed(x.source) is not scales for x in token_scales):
        return None
    if _first(_reduced(largest, aten.amax), aten.abs) is not values:
        return None
    return _Steps(Prologue(quantizes=True), _widened(values), largest)


def _read_norm(y: Node, dtype: torch.dtype) -> _Steps | None:
    """`y` is in `dtype`, or is in fp32 because Inductor has dropped a cast to `dtype` and back."""
    forms: list[tuple[Node | None, NormWeight, Node | None]] = [(_widened(y, dtype), NormWeight.NONE, None)]
    for first, second in _both_orders(y, aten.mul) if value(y).dtype == dtype else []:
        forms.append((_cast_from(first, dtype), NormWeight.AFTER_ROUNDING, second))
    for first, second in _both_orders(forms[0][0], aten.mul):
        forms.append((first, NormWeight.BEFORE_ROUNDING, _widened(second)))
        for weight, one in _both_orders(second, aten.add):
            if one == 1 and value(second).dtype == torch.float32:
                forms.append((first, NormWeight.PLUS_ONE, _widened(weight)))

    for normalized, kind, weight in forms:
        if not (steps := _read_normalizing(normalized, dtype)):
            continue
        if kind is NormWeight.NONE or _is_like(weight, value(steps.x), value(steps.x).shape[-1:]):
            return steps._replace(prologue=replace(steps.prologue, weight=kind), weight=weight)
    return None


def _read_normalizing(y: Node | None, dtype: torch.dtype) -> _Steps | None:
    """`x * rsqrt(mean(x ** 2) + eps)` in fp32, or the same with a division."""
    forms = [(x, _first(factor, aten.rsqrt)) for x, factor in _both_orders(y, aten.mul)]
    forms += [(x, _first(divisor, aten.sqrt)) for x, divisor in _both_orders(y, aten.div)[:1]]
    for x, total in forms:
        for mean, eps in _both_orders(total, aten.add):
            squares = _reduced(mean, aten.mean)
            match _operands(squares, aten.pow), _operands(squares, aten.mul):
                case [base, 2], _:
                    factors = [x, base]
                case _, [left, right]:
                    factors = [x, left, right]
                case _:
                    continue
            source, *others = dict.fromkeys(map(_widened, factors))
            if others or not isinstance(source, Node) or not isinstance(eps, float) or not 0 <= eps <= 1:
                continue
            if value(source).dtype == dtype and value(squares).dtype == value(mean).dtype == torch.float32:
                return _Steps(Prologue(eps=eps), source, mean)
    return None


def _addends(x: Node) -> list[Node]:
    """The sum is stored row by row, so it must have been traced that way."""
    is_sum = x.target is aten.add.Tensor and not x.kwargs and value(x).is_contiguous()
    addends: list[Any] = list(x.args) if is_sum else []
    return addends if all(_is_like(each, value(x), value(x).shape) for each in addends) else []


def _is_like(node: Any, x: torch.Tensor, shape: torch.Size) -> bool:
    if not isinstance(node, Node) or not isinstance(own := node.meta.get("val"), torch.Tensor):
        return False
    return (own.dtype, own.device) == (x.dtype, x.device) and same_sizes(own.shape, shape)


def _reduced(node: Any, packet: Any) -> Any:
    """The operand of a reduction along the last dimension, which it keeps."""
    match _operands(node, packet):
        case [x, [dim], True] if dim in (-1, value(_unviewed(node)).dim() - 1):
            return x
    return None


def _widened(node: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The node before any cast to `dtype`."""
    return _cast_from(node, dtype) or _unviewed(node)


def _cast_from(node: Any, dtype: torch.dtype) -> Any:
    """The operand of a cast to `dtype`."""
    operand = _first(node, CAST)
    return operand if operand and value(_unviewed(node)).dtype == dtype else None


def _both_orders(node: Any, packet: Any) -> list[list[Any]]:
    operands = _operands(node, packet)
    return [operands, operands[::-1]] if len(operands) == 2 else []


def _first(node: Any, op: Any) -> Any:
    return next(iter(_operands(node, op)), None)


def _operands(node: Any, op: Any) -> list[Any]:
    """The arguments of a call to this op or to any overload of it, each without the views that keep its rows."""
    node = _unviewed(node)
    if (
        not isinstance(node, Node)
        or node.kwargs
        or op not in (node.target, getattr(node.target, "overloadpacket", None))
    ):
        return []
    return [_unviewed(x) for x in node.args]


def _unviewed(node: Any) -> Any:
    while isinstance(node, Node) and node.target in _SAME_ROWS:
        view, whole = value(node), value(node.args[0])
        if not same_sizes([view.numel(), *view.shape[-1:]], [whole.numel(), *whole.shape[-1:]]):
            break
        node = node.args[0]
    return node
