"""Hooks into Inductor's algorithm selector: add our choices, and time any race that has them."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite, nextafter
from typing import Any

from torch._inductor.ir import ChoiceCaller
from torch._inductor.select_algorithm import ExternKernelCaller, get_algorithm_selector_cache
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.autotune import pins, timer
from cutlass_backend.autotune.records import fingerprint
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import graph_cache, lowered, notes, site, timing, tokens
from cutlass_backend.inductor.choices import Choice, RangeChoice, Row, enter, in_tie_order, is_spare
from cutlass_backend.spec import Problem


def install() -> None:
    """At each compile, since a user may have cleared the selector's preprocessing functions or added to them."""
    selector: Any = get_algorithm_selector_cache()
    if _add_choices not in selector.preprocessing_fns:
        selector.preprocessing_fns.insert(0, _add_choices)  # first, so that the user's filters see ours
    if _note_choices in selector.preprocessing_fns:
        selector.preprocessing_fns.remove(_note_choices)
    selector.add_preprocessing_fn(_note_choices)  # last, so that it sees what those filters left


def _add_choices(choices: list[ChoiceCaller]) -> list[ChoiceCaller]:
    if not tokens.is_selected():
        return choices
    atens = [choice for choice in choices if type(choice) is ExternKernelCaller]
    aten = next((choice for choice in atens if choice.name in lowered.ATEN_NAMES), None)
    if aten is None:
        return choices
    try:
        return _enter(lowered.read(aten), choices, atens)
    except UnsupportedError as reason:
        shapes = ", ".join("x".join(map(str, node.get_size())) for node in aten.input_nodes)
        log.info(f"declined {aten.name}({shapes}): {reason}")
        notes.declined(V.graph.current_node, reason)
        if pins.load():
            pins.warn_declined(_problem_of(aten), reason)
        return choices


def _note_choices(choices: list[ChoiceCaller]) -> list[ChoiceCaller]:
    node = getattr(V.graph, "current_node", None) if tokens.is_selected() else None
    if node and (notes.KEY in node.meta or any(isinstance(x, Row) or x.name in lowered.ATEN_NAMES for x in choices)):
        notes.entered(choices)
    return choices


def _problem_of(aten: ExternKernelCaller) -> Problem:
    *batch, m, n = aten.layout.size
    k = aten.input_nodes[0 if aten.name == "_scaled_mm" else -2].get_size()[-1]
    return Problem(*site.hints([m, n, k, *batch]))


def _enter(gemm: site.Site, choices: list[ChoiceCaller], atens: Sequence[ChoiceCaller]) -> list[ChoiceCaller]:
    ours, is_final = enter(gemm, tokens.aten_competes())
    if is_final:
        return [*(ours or atens[:1])]
    if gemm.max_m is None:
        return [*choices, *ours]
    if len(choices) > len(atens):
        log.info(f"M is symbolic in {gemm.problem}, so templates that are tuned for a single M are left out")
    return [*atens, *ours]


def _has_ours(choices: Sequence[ChoiceCaller]) -> bool:
    return any(isinstance(choice, Choice) for choice in choices)


def make_benchmark_fn(original: Callable[..., Any], selector: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _has_ours(args[0] if args else kwargs["choices"]):
        return original(*args, **kwargs)
    make_inputs = partial(selector.get_inputs, *args, hint_override=kwargs.get("hint_override"))
    return partial(timing.time_choices, make_inputs)


class _NotWorthKeeping(Exception):  # noqa: N818
    """Carries timings past the line at which Inductor would store them."""


def lookup(original: Callable[..., timing.Timings], _selector: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    has_ours = _has_ours(args[0] if args else kwargs["choices"])
    timings = (partial(_lookup_ours, original) if has_ours else original)(*args, **kwargs)
    notes.timed(timings)
    return timings


def _lookup_ours(
    cached: Callable[..., timing.Timings],
    choices: list[ChoiceCaller],
    op: str,
    inputs: str,
    benchmark: Callable[[Any], timing.Timings] | None,
    **kwargs: Any,
) -> timing.Timings:
    # Replay times are not comparable with those that other compiles store, so they get entries of their own.
    # So do means over ranges of M, which Inductor would file with the times of the M that it first saw.
    op = "@".join([op, tokens.TOKEN, fingerprint(), *(x.name for x in choices if isinstance(x, RangeChoice))])
    recorded = timing.recall(choices)  # which outranks Inductor's own cache, so that all ranks agree
    if benchmark is None:
        return recorded or cached(choices, op, inputs, None, **kwargs)

    def keep_if_whole(timed: Sequence[ChoiceCaller]) -> timing.Timings:
        timings = benchmark(timed)
        if not all(choice.finished(time) for choice, time in timings.items() if isinstance(choice, Choice)):
            raise _NotWorthKeeping(timings)  # a full disk or GPU may not be full next time
        return timings

    try:
        timings = cached(choices, op, inputs, keep_if_whole, **kwargs)
        if not recorded:
            timing.adopt(timings)
    except _NotWorthKeeping as escape:
        timings = escape.args[0]
        graph_cache.skip_this_graph()
    timings = recorded or timings
    listed = {choice: time for choice, time in timings.items() if not is_spare(choice)}
    return _with_ties_broken(choices, listed if any(map(isfinite, listed.values())) else timings)


def _with_ties_broken(choices: Sequence[ChoiceCaller], timings: timing.Timings) -> timing.Timings:
    """Inductor takes the least time, so the winner of a near-tie gets one that is just below the rest."""
    winner = timer.fastest({choice: timings[choice] for choice in in_tie_order(choices) if choice in timings})
    best = min(timings.values())
    return timings | {winner: nextafter(best, 0)} if isfinite(best) else timings
