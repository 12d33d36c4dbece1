"""The FX pass that replaces GEMMs with `fused_gemm`: epilogues, gated GEMMs, horizontal fusion and prologues.

A dense GEMM that has nothing to fuse stays as it is, and selector.py adds our choices when Inductor autotunes it.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import combinations, islice
from math import gcd
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch._inductor import config
from torch._inductor.pattern_matcher import compute_mutation_region_ids
from torch.fx import Graph, Node

from cutlass_backend import ops
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import backend_list, lookahead, lowering, sizes
from cutlass_backend.inductor.activation_quant import share_quantisers
from cutlass_backend.inductor.attention import rewrite_decode_attention
from cutlass_backend.inductor.compressed import SEMI_STRUCTURED_OPS
from cutlass_backend.inductor.convolution import rewrite_convolutions
from cutlass_backend.inductor.epilogue_fusion import longest_epilogue
from cutlass_backend.inductor.experts import keep_operand_layouts, rewrite_experts
from cutlass_backend.inductor.fused_op import Pattern, compressed_op_name, fused_gemm
from cutlass_backend.inductor.gemm_report import note_declined
from cutlass_backend.inductor.matcher import GEMM_OPS, MatchedGemm, has_compressed_weight, match_gemm
from cutlass_backend.inductor.passes import register_pass
from cutlass_backend.inductor.prologue_fusion import fused_prologue
from cutlass_backend.inductor.replacement import Output, Replacement
from cutlass_backend.inductor.specs import is_deterministic, log_declined
from cutlass_backend.inductor.views import RESHAPES, SPLITS, ResultView, View, aten, is_alias, same_sizes, value
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, MAX_PARTS

_PARTNERS = 4  # how many other GEMMs are tried as the second half of a gated GEMM
_WIDTH_UNIT = 16  # so that the second half of every operand is aligned
_NEIGHBOURS = 5  # how many consecutive GEMMs are considered for one horizontal fusion
# Custom ops and Triton kernels that overwrite an operand come to use `as_strided` after our pass.
_COUNT_FROM_THE_BUFFERS_START = (
    *(aten.as_strided.default, aten.as_strided_scatter.default),
    *(auto_functionalized, auto_functionalized_v2, triton_kernel_wrapper_functional),
)
_MAY_RUN_IN_PLACE = (
    *(aten.index_put.default, aten._unsafe_index_put.default),
    *(aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default),
)


@cache
def install() -> None:
    lowering.install()
    register_pass(fuse_gemms)


def fuse_gemms(graph: Graph) -> None:
    sizes.read_sizes_early(graph)
    rewrite_decode_attention(graph)
    rewrite_convolutions(graph)
    share_quantisers(graph)
    compute_mutation_region_ids(graph)
    rewrite_experts(graph)
    gemms = _calls(graph, [*GEMM_OPS, fused_gemm])
    groups = _grouped(gemms, _size_and_layout)
    siblings = {gemm: group for group in map(deque, groups) for gemm in group}
    for gemm in gemms:
        if not gemm._erased:
            _fuse_epilogue(gemm, siblings.get(gemm, deque()))
    for group in _grouped(_calls(graph, [*GEMM_OPS, fused_gemm]), lambda matched: matched.problem.m):
        _fuse_horizontally(group)
    for gemm in _calls(graph, [*GEMM_OPS, fused_gemm]):
        _fuse_prologue(gemm)
    keep_operand_layouts(graph)
    lookahead.start_builds(graph)


def _calls(graph: Graph, targets: Iterable[Any]) -> list[Node]:
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


def _grouped(gemms: Iterable[Node], key: Callable[[MatchedGemm], Hashable]) -> list[list[Node]]:
    """Groups GEMMs by activations, spec and `key`. It returns nodes, since later rewrites make a match stale."""
    groups = defaultdict(list)
    for gemm in gemms:
        with suppress(UnsupportedError):
            if _may_fuse(matched := match_gemm(gemm)):
                groups[matched.activations, matched.fused, key(matched)].append(gemm)
    return [group for group in groups.values() if len(group) > 1]


def _size_and_layout(matched: MatchedGemm) -> Hashable:
    return matched.problem, matched.was_column_major


def _may_fuse(matched: MatchedGemm) -> bool:
    """Not if eager's roundings are asked for, nor if async tensor parallelism will look for ATen's GEMMs after us.

    Nor in batch-invariant mode, since what is fused, and so where it is rounded, can depend on M.
    """
    is_sought = config._micro_pipeline_tp or backend_list.keeps_aten_gemms()
    is_claimed = is_sought and matched.fused.pattern is Pattern.DENSE
    keeps_roundings = config.emulate_precision_casts or backend_list.is_batch_invariant()
    return not (keeps_roundings or is_claimed or matched.fused.gemm.gated)


def _needs_our_lowering(matched: MatchedGemm) -> bool:
    """Whether a GEMM with nothing to fuse becomes `fused_gemm` too, since selector.py would not see its operands."""
    if matched.node.target is aten._scaled_mm_v2.default:
        return matched.fused.gemm.block_scaled
    if matched.node.target is aten.mm.default and backend_list.is_batch_invariant():
        return True  # or Inductor could merge it with an add
    return matched.node.target is not fused_gemm and matched.fused.pattern is not Pattern.DENSE


def _fuse_epilogue(gemm: Any, siblings: deque[Node]) -> None:
    try:
        matched = match_gemm(gemm)
    except UnsupportedError as reason:
        _log_declined(gemm, reason)
        return
    replacement = None
    if _may_fuse(matched):
        partners = _partners(gemm, siblings)
        gated = (longest_epilogue([matched, match_gemm(partner)]) for partner in partners)
        replacement = next(filter(None, gated), None) or longest_epilogue([matched])
    if not replacement and _needs_our_lowering(matched):
        try:
            replacement = Replacement.alone(matched)
        except UnsupportedError as reason:
            _log_declined(gemm, reason)
    if replacement:
        matched = match_gemm(replacement.apply())
    if _may_fuse(matched) and (pair := _halves(matched)) and (replacement := longest_epilogue(pair)):
        replacement.apply()


def _fuse_prologue(gemm: Node) -> None:
    """Not in deterministic mode, where nothing is timed and so the unfused form could not compete."""
    with suppress(UnsupportedError):
        if not is_deterministic() and _may_fuse(matched := match_gemm(gemm)) and (found := fused_prologue(matched)):
            found.apply()


def _partners(gemm: Node, siblings: deque[Node]) -> list[Node]:
    """The GEMMs that may form a gated GEMM with this one. They are matched again, since fusions change the graph."""
    while siblings and siblings[0]._erased:
        siblings.popleft()
    others = list(islice((x for x in siblings if x is not gemm and not x._erased), _PARTNERS))
    groups = _grouped([gemm, *others], _size_and_layout) if others else []
    return next((rest for first, *rest in groups if first is gemm), [])


def _fuse_horizontally(gemms: list[Node]) -> None:
    """Each GEMM is matched again whenever it is tried, since a fusion rewrites the graph around its neighbours."""
    pending = deque(gemms)
    while len(pending) > 1:
        matches: list[MatchedGemm] = []
        while pending and len(matches) < _NEIGHBOURS:
            if not (gemm := pending.popleft())._erased and _can_join(matched := match_gemm(gemm)):
                matches.append(matched)
        if matches and (replacement := _joined(matches)):
            replacement.apply()
        pending.extendleft(matched.node for matched in reversed(matches[1:]))


def _log_declined(gemm: Any, reason: UnsupportedError) -> None:
    """Dense GEMMs are left out, since selector.py logs those when Inductor autotunes them."""
    prefix = "as a compressed GEMM, "
    if gemm.target is ops.gemm:
        spec = ops.loads(gemm.args[1])
        name, prefix = compressed_op_name(spec), prefix * (not spec.has_offsets)
    elif gemm.target is aten._scaled_mm_v2.default:  # which Inductor does not always autotune
        name, prefix = "_scaled_mm_v2", ""
    elif has_compressed_weight(gemm):
        name = "quantised " * (gemm.target not in SEMI_STRUCTURED_OPS) + gemm.target.overloadpacket.__name__
    else:
        return
    log_declined(name, [value(node) for node in gemm.all_input_nodes], reason)
    note_declined(gemm, f"{prefix}{reason}")


def _halves(matched: MatchedGemm) -> list[MatchedGemm]:
    """Reads a GEMM whose result is only used as two halves along N as two GEMMs. Otherwise the list is empty."""
    spec, n = matched.fused.spec, matched.extents[-1]
    if spec.sparse or spec.gated or spec.block_scaled or spec.grouped_k or spec.epilogue.stores:
        return []
    if matched.result_view.order or not isinstance(n, int) or n % (2 * _WIDTH_UNIT):
        return []
    whole: Any = matched.result
    shape = matched.result_view.shape
    while len(whole.users) == 1 and (user := next(iter(whole.users))).target in RESHAPES:
        whole, shape = user, user.args[1]
    pieces = _pieces(whole, n)
    inputs = zip(reversed(matched.operands), reversed(matched.fused.epilogue.inputs), strict=False)
    if not pieces or not all(_has_width(view, n) for view, x in inputs if x.broadcast.varies[1]):
        return []

    def half(piece: Node, start: int) -> MatchedGemm:
        a, *rest = matched.operands
        by_channel = [x for x in rest if _has_width(x, n) and x not in matched.row_operands]
        operands = [x.then(aten.slice.Tensor, -1, start, start + n // 2) if x in by_channel else x for x in rest]
        result_view = ResultView(shape and (*shape[:-1], n // 2))
        return replace(matched, operands=[a, *operands], result=piece, result_view=result_view, is_half=True)

    return [half(pieces[0], 0), half(pieces[1], n // 2)]


def _pieces(whole: Node, n: int) -> list[Node]:
    """The nodes of the left and right half of `whole`, if those are its only users."""
    users: list[Any] = list(whole.users)
    x = value(whole)
    if not same_sizes(x.shape[-1:], [n]):
        return []
    if len(users) == 1 and users[0].target in SPLITS and len(users[0].meta["val"]) == 2:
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


def _can_join(matched: MatchedGemm) -> bool:
    spec, n = matched.fused.spec, matched.extents[-1]
    if (
        not matched.may_decode
        or spec.batched
        or spec.row_operands
        or spec.gated
        or spec.epilogue.stores
        or matched.was_column_major
    ):
        return False
    is_aligned = isinstance(n, int) and n * spec.out_dtype.bytes % ALIGNMENT_BYTES == 0
    return is_aligned and not _needs_its_strides(matched.result, is_one_row=same_sizes(matched.extents[:1], [1]))


def _joined(matches: Sequence[MatchedGemm]) -> Replacement | None:
    """Fuses the first GEMM with as many of the others as one kernel takes. All have the same `a` and spec.

    This pays where M is so small that each GEMM alone would leave the GPU half idle.
    """
    for group in _horizontal_groups(matches):
        widths = [matched.problem.n for matched in group]
        fused = replace(group[0].fused, parts=tuple(width // gcd(*widths) for width in widths))
        operands = [group[0].operands[0], *(view for matched in group for view in matched.operands[1:])]
        outputs = [Output(matched.result, place, matched.result_view) for place, matched in enumerate(group)]
        with suppress(UnsupportedError):
            whole = replace(group[0], fused=fused, operands=operands)
            return Replacement(whole, outputs, [x.result for x in group], [x.node for x in group])
    return None


def _horizontal_groups(matches: Sequence[MatchedGemm]) -> Iterator[list[MatchedGemm]]:
    """The groups to try, largest first. Each is sorted by N, so that the graph's order does not change the kernel."""
    for count in range(MAX_PARTS - 1, 0, -1):
        for others in combinations(matches[1:_NEIGHBOURS], count):
            yield sorted([matches[0], *others], key=lambda matched: -matched.problem.n)


def _needs_its_strides(node: Node, is_one_row: bool) -> bool:
    """Whether a result cannot be a slice of a wider matrix, which Inductor would return as it is, or copy for an op."""

    def needs(user: Node) -> bool:
        if user.target in _COUNT_FROM_THE_BUFFERS_START:
            return True
        if is_alias(user) or (user.target in _MAY_RUN_IN_PLACE and user.args[0] is node):
            return _needs_its_strides(user, is_one_row)
        return not (is_one_row or _takes_any_strides(user))

    return any(map(needs, node.users))


def _takes_any_strides(node: Node) -> bool:
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return node.target is fused_gemm or (is_op and getattr(node.target, "namespace", None) in ("aten", "prims"))
