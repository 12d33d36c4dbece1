"""Hooks into Inductor's algorithm selector: adds our choices for plain GEMMs, and times any GEMM that has them."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite, nextafter
from typing import Any

import torch
from torch._inductor.ir import ChoiceCaller, IRNode
from torch._inductor.select_algorithm import ExternKernelCaller, get_algorithm_selector_cache
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.autotune import pins, timer
from cutlass_backend.autotune.records import fingerprint
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import backend_list, graph_cache, precision, timing
from cutlass_backend.inductor.choices import (
    BaseChoice,
    LoweredGemm,
    PlanChoice,
    RangeChoice,
    in_tie_order,
    ir_hints,
    is_fallback,
    kernel_choices,
    strided,
)
from cutlass_backend.inductor.convolution import CONVOLUTION
from cutlass_backend.inductor.gemm_report import NOTE_KEY, note_choices, note_declined, note_timings
from cutlass_backend.inductor.matcher import ATEN_CHOICES, arguments_of, read_aten_choice
from cutlass_backend.inductor.specs import Matrix
from cutlass_backend.runtime.operands import broadcast_of
from cutlass_backend.spec import Problem


def install() -> None:
    """Runs at each compile, since a user may have cleared the selector's preprocessing functions or added to them."""
    selector: Any = get_algorithm_selector_cache()
    if _add_choices not in selector.preprocessing_fns:
        selector.preprocessing_fns.insert(0, _add_choices)  # first, so that the user's filters see ours
    if _note_final_choices in selector.preprocessing_fns:
        selector.preprocessing_fns.remove(_note_final_choices)
    selector.add_preprocessing_fn(_note_final_choices)  # last, so that it sees what those filters left


def _add_choices(choices: list[ChoiceCaller]) -> list[ChoiceCaller]:
    if not backend_list.is_selected():
        return choices
    atens = [choice for choice in choices if type(choice) is ExternKernelCaller]
    aten = next((choice for choice in atens if choice.name in ATEN_CHOICES), None)
    if aten is None:
        return choices
    try:
        return _with_ours(_read(aten), choices, atens)
    except UnsupportedError as reason:
        shapes = ", ".join("x".join(map(str, node.get_size())) for node in aten.input_nodes)
        log.info(f"declined {aten.name}({shapes}): {reason}")
        note_declined(V.graph.current_node, reason)
        if backend_list.is_batch_invariant():
            log.warn_once(f"{aten.name}({shapes}) is not batch-invariant, because {reason}", topic=str(reason))
        if pins.load():
            pins.warn_declined(_problem_of(aten), reason)
        return choices


def _read(aten: ExternKernelCaller) -> LoweredGemm:
    """Reads the GEMM from ATen's choice, whose buffers have their real layouts. Raises UnsupportedError."""
    node, kwargs = V.graph.current_node, dict(aten.kwargs)
    if node.target is CONVOLUTION:  # Inductor has made it an mm, so it is not declined after all
        node.meta.pop(NOTE_KEY, None)
        precision.check_convolution(aten.layout.dtype)
    elif node.target is torch.ops.aten._scaled_mm.default:
        kwargs["scale_result"] = arguments_of(node)["scale_result"]  # Inductor leaves it out of the choice
    inputs = [_matrix(buffer, index) for index, buffer in enumerate(aten.input_nodes)]
    spec, operands = read_aten_choice(aten.name, inputs, kwargs, aten.layout.dtype)
    return LoweredGemm.of(aten.input_nodes, aten.layout, spec, [x.source for x in operands])


def _matrix(buffer: IRNode, index: int) -> Matrix:
    size, broadcast = ir_hints(buffer.get_size()), broadcast_of(buffer.get_size(), buffer.get_stride())
    return Matrix(buffer.get_device_or_error(), buffer.get_dtype(), size, broadcast, partial(strided, buffer), index)


def _note_final_choices(choices: list[ChoiceCaller]) -> list[ChoiceCaller]:
    node = getattr(V.graph, "current_node", None) if backend_list.is_selected() else None
    if node and (NOTE_KEY in node.meta or any(isinstance(x, BaseChoice) or x.name in ATEN_CHOICES for x in choices)):
        note_choices(choices)
    return choices


def _problem_of(aten: ExternKernelCaller) -> Problem:
    *batch, m, n = aten.layout.size
    k = aten.input_nodes[0 if aten.name in ("_scaled_mm", "_grouped_mm") else -2].get_size()[-1]
    if aten.name == "_grouped_mm":
        batch = batch or list(aten.input_nodes[-1].get_size())
    return Problem(*ir_hints([m, n, k, *batch]))


def _with_ours(gemm: LoweredGemm, choices: list[ChoiceCaller], atens: Sequence[ChoiceCaller]) -> list[ChoiceCaller]:
    ours, is_final = kernel_choices(gemm, backend_list.aten_competes())
    if is_final:
        return [*(ours or atens[:1])]
    if backend_list.is_batch_invariant():
        return [*atens, *ours]
    if gemm.max_m is None:
        return [*choices, *ours]
    if len(choices) > len(atens):
        log.info(f"M is symbolic in {gemm.problem}, so templates that are tuned for a single M are left out")
    return [*atens, *ours]


def _has_ours(choices: Sequence[ChoiceCaller]) -> bool:
    return any(isinstance(choice, PlanChoice) for choice in choices)


def make_benchmark_fn(original: Callable[..., Any], selector: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _has_ours(args[0] if args else kwargs["choices"]):
        return original(*args, **kwargs)
    make_inputs = partial(selector.get_inputs, *args, hint_override=kwargs.get("hint_override"))
    return partial(timing.time_choices, make_inputs)


class _NotWorthKeeping(Exception):  # noqa: N818
    """Carries timings that include a failure out of Inductor's `lookup`, before it can cache them."""


def lookup(original: Callable[..., timing.Timings], _selector: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    has_ours = _has_ours(args[0] if args else kwargs["choices"])
    timings = (partial(_lookup_ours, original) if has_ours else original)(*args, **kwargs)
    note_timings(timings)
    return timings


def _lookup_ours(
    cached: Callable[..., timing.Timings],
    choices: list[ChoiceCaller],
    op: str,
    inputs: str,
    benchmark: Callable[[Any], timing.Timings] | None,
    **kwargs: Any,
) -> timing.Timings:
    # We time by CUDA graph replay, which is not comparable with Inductor's timer, so our times get their own keys.
    # So do means over ranges of M, which Inductor would file under the first M that it saw.
    op = "@".join([op, backend_list.PLUGIN, fingerprint(), *(x.name for x in choices if isinstance(x, RangeChoice))])
    recorded = timing.recall(choices)  # our records outrank Inductor's cache, so that all ranks agree
    if benchmark is None:
        return recorded or cached(choices, op, inputs, None, **kwargs)
    timings = recorded or _cached_or_timed(partial(cached, choices, op, inputs, **kwargs), benchmark)
    listed = {choice: time for choice, time in timings.items() if not is_fallback(choice)}
    return _with_ties_broken(choices, listed if any(map(isfinite, listed.values())) else timings)


def _cached_or_timed(cached: Callable[..., timing.Timings], benchmark: Callable[[Any], timing.Timings]) -> Any:
    def keep_unless_failed(timed: Sequence[ChoiceCaller]) -> timing.Timings:
        timings = benchmark(timed)
        if not all(choice.is_cacheable(time) for choice, time in timings.items() if isinstance(choice, PlanChoice)):
            raise _NotWorthKeeping(timings)  # a full disk or GPU may not be full next time
        return timings

    try:
        timings = cached(keep_unless_failed)
    except _NotWorthKeeping as escape:
        graph_cache.skip_this_graph()
        return escape.args[0]
    timing.adopt(timings)
    return timings


def _with_ties_broken(choices: Sequence[ChoiceCaller], timings: timing.Timings) -> timing.Timings:
    """Inductor takes the least time, so the winner of a near-tie gets one that is just below the rest."""
    winner = timer.fastest({choice: timings[choice] for choice in in_tie_order(choices) if choice in timings})
    best = min(timings.values())
    return timings | {winner: nextafter(best, 0)} if isfinite(best) else timings
