"""Runs our FX passes, and stops Inductor's decompositions, patterns and padding from hiding GEMMs that we can run."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch._inductor import config, decomposition
from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, GraphPatternEntry, Match
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import backend_list
from cutlass_backend.inductor.compressed import is_quantised
from cutlass_backend.inductor.matcher import MatchedGemm, has_compressed_weight, match_gemm
from cutlass_backend.inductor.specs import check_activations, check_mm, log_declined, supports_mm
from cutlass_backend.inductor.views import value
from cutlass_backend.spec import Layout
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_MM_OPS = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]


def register_pass(rewrite: Callable[[Graph], None], when: Callable[[], bool] = backend_list.is_selected) -> None:
    """Runs `rewrite` before Inductor's first post-grad patterns, and before the passes registered so far.

    `post_grad_custom_pre_pass` comes too early: no-op views, copies and assertions still hide the epilogues there.
    """
    apply = post_grad.pass_patterns[0].apply

    def rewrite_and_apply(graph: Graph | GraphModule) -> int:
        if when():
            rewrite(graph.graph if isinstance(graph, GraphModule) else graph)
        return apply(graph)

    vars(post_grad.pass_patterns[0]).update(apply=rewrite_and_apply)


@cache
def install_decompositions() -> None:
    """Amends Inductor's decompositions. Passing a table to `compile_fx` would turn off the FX cache in torch 2.14."""
    table = decomposition.decompositions
    amendments: dict[Any, Callable[..., Any]] = {
        **dict.fromkeys(_MM_OPS, _keep_single_rows),
        torch.ops.aten.addmm.default: _amend_addmm,
    }
    table.update({op: partial(_if_selected, amend, table[op]) for op, amend in amendments.items() if op in table})
    decomposition.fast_random_decomps.cache_clear()  # it keeps a copy of the table
    register_pass(_stack_rows)
    mm = CallFunction(_MM_OPS, Arg(), Arg())
    entry = GraphPatternEntry(pattern=mm, extra_check=_was_kept_but_declined, handler=_decompose_after_all)
    entry.register(post_grad.pass_patterns[0])


def _if_selected(amend: Callable[..., Any], decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return amend(decompose, *args, **kwargs) if backend_list.is_selected() else decompose(*args, **kwargs)


def _keep_single_rows(decompose: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """Inductor would turn a GEMM with M = 1 into a multiply and a sum, before any GEMM backend is asked.

    Whether we can run it depends on where the weight comes from, which only the finished graph tells.
    """
    if backend_list.is_batch_invariant() and a.is_cuda:
        return NotImplemented
    if config.coordinate_descent_tuning and _is_single_row(a, b):
        try:
            check_activations(a)
        except UnsupportedError as reason:
            log_declined("mm", (a, b), reason)
        else:
            return NotImplemented
    return decompose(a, b)


def _is_single_row(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A bmm counts when its whole batch shares one matrix, as when `linear` is given `x[:, -1:]`."""
    has_one_matrix = b.dim() == 2 or statically_known_true(b.stride(0) == 0) or statically_known_true(b.shape[0] == 1)
    return has_one_matrix and statically_known_true(a.shape[-2] == 1)


def _is_one_mm(match: Match) -> bool:
    a, b = (value(node) for node in match.args)
    if not _is_single_row(a, b) or is_quantised(match.args[1]):
        return False
    with V.fake_mode:
        return supports_mm(a[:, 0], b[0])


def _stack_rows(graph: Graph) -> None:
    """Turns a bmm of single rows by one shared matrix into an mm, which reads that matrix only once."""
    bmm = torch.ops.aten.bmm.default
    for node in graph.find_nodes(op="call_function", target=bmm):
        match: Any = CallFunction(bmm, Arg(), Arg()).match(node)
        if _is_one_mm(match):
            match.replace_by_example(lambda a, b: torch.mm(a[:, 0], b[0]).view(-1, 1, b.shape[2]), match.args)


def _was_kept_but_declined(match: Match) -> bool:
    a, b = (value(node) for node in match.args)
    if not (backend_list.is_selected() and config.coordinate_descent_tuning and _is_single_row(a, b)):
        return False
    if backend_list.is_batch_invariant():  # the selector warns of a GEMM that we decline
        return False
    try:
        check_activations(a)
    except UnsupportedError:  # then Inductor kept the GEMM itself, as it does on a CPU
        return False
    if is_quantised(match.args[1]):  # fusion declined it, and a dense kernel would need it dequantised to memory
        return True
    try:
        check_mm(a, b)
    except UnsupportedError as reason:
        log_declined("mm" if a.dim() == 2 else "bmm", (a, b), reason)
        return True
    return False


def _decompose_after_all(match: Match, a: Node, b: Node) -> None:
    def reduction(*operands: Any) -> Any:
        return (decomposition.mm if operands[0].dim() == 2 else decomposition.bmm)(*operands)

    match.replace_by_example(reduction, [a, b])


def _amend_addmm(decompose: Callable[..., Any], bias: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """With autotuning on, torch 2.14 fails to lower an addmm whose bias is 0-dimensional.

    In batch-invariant mode every addmm becomes an mm and an add. `F.linear` takes that form for a strided input, and
    whether a slice is strided can depend on the batch size.
    """
    if backend_list.is_batch_invariant() and not kwargs and len(args) == 2:
        return torch.mm(*args) + bias
    if bias.dim() == 0:
        return torch.addmm(bias.unsqueeze(0), *args, **kwargs)
    return decompose(bias, *args, **kwargs)


@cache
def install_mm_plus_mm() -> None:
    for entry in chain.from_iterable(chain.from_iterable(x.patterns.values() for x in post_grad.pass_patterns)):
        if entry.extra_check is post_grad.is_valid_mm_plus_mm:
            entry.extra_check = partial(_merges_mm_plus_mm, entry.extra_check)


def _merges_mm_plus_mm(is_valid: Callable[[Match], bool], match: Match) -> bool:
    """Keeps `a @ b + c @ d` as two GEMMs if we can run both. Linears that share an input have this gradient."""
    if not is_valid(match):
        return False
    if not backend_list.is_selected():
        return True
    a, b, c, d = (match.kwargs[f"mat{index}"].meta["val"] for index in (1, 2, 3, 4))
    return not (supports_mm(a, b) and supports_mm(c, d))


def should_pad(decide: Callable[..., bool], _instance: None, args: Any, kwargs: dict[str, Any]) -> bool:
    """Inductor pads GEMMs for cuBLAS before our pass sees them. Its copies and slices would hide what we can fuse."""
    if backend_list.is_selected():
        from torch._inductor.fx_passes import pad_mm  # late, so that only this hook depends on it

        gemm = args[0].output_node()
        with suppress(UnsupportedError):
            if has_compressed_weight(gemm):
                match_gemm(gemm)
                return False
            if (
                not config.force_shape_pad
                and pad_mm.can_pad(*args[1:], **kwargs)
                and _would_align_nothing(match_gemm(gemm))
            ):
                return False
    return decide(*args, **kwargs)


def _would_align_nothing(matched: MatchedGemm) -> bool:
    """Inductor also pads M when no operand is contiguous along M, if noise in its timing favours that."""
    spec, problem = matched.fused.spec, matched.problem
    unit = ALIGNMENT_BYTES // spec.dtype.bytes
    is_aligned = spec.alignment == ALIGNMENT_BYTES and problem.n % unit == 0 and problem.k % unit == 0
    return is_aligned and spec.a_layout is Layout.ROW
