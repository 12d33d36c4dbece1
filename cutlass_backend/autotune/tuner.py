"""Races kernels, and perhaps ATen, at one size."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

import torch

from cutlass_backend import log
from cutlass_backend.autotune import timer
from cutlass_backend.autotune.entrants import admitted, trusted
from cutlass_backend.autotune.records import Record
from cutlass_backend.errors import TuningError
from cutlass_backend.kernels import Kernel, Plan
from cutlass_backend.runtime import fallback
from cutlass_backend.runtime.operands import RandomOperands, Strides, empty_output, with_strides
from cutlass_backend.runtime.validation import Trial
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.tensors import weight_places

Times = dict[Kernel | None, float]  # microseconds; None stands for ATen, and inf for a failure


def recall(
    problem: Problem, entrants: Sequence[Kernel | None], device: torch.device, strides: Strides | None = None
) -> Times | None:
    """Only a static shape has `strides`. A race that ATen was in also answers for the same one without it."""
    entrants = trusted(entrants, device)
    for raced in [entrants] if None in entrants else [entrants, [*entrants, None]]:
        if times := _record(problem, raced, device, strides).load():
            return dict(zip(entrants, times, strict=False))
    return None


def measure(
    spec: GemmSpec,
    problem: Problem,
    entrants: Sequence[Kernel | None],
    device: torch.device,
    strides: Strides | None = None,
) -> Times:
    """Leaves out the kernels that are known to fail here. It is empty, with a warning, if timing is not possible."""
    if times := recall(problem, entrants, device, strides):
        return times
    try:
        fit = admitted(trusted(entrants, device), problem, device)
        entrants = trusted(entrants, device)
        with _record(problem, entrants, device, strides).racing():
            # Another rank may have lost the same entrants, for a cause that earns no verdict.
            if times := recall(problem, entrants, device, strides) or recall(problem, fit, device, strides):
                return dict.fromkeys(entrants, inf) | times
            times = dict.fromkeys(entrants, inf) | (_race(spec, problem, fit, device, *strides or ()) if fit else {})
            remember(problem, times, device, strides)
            return times
    except TuningError as reason:
        warn_untimed(reason)
        return {}


def remember(problem: Problem, times: Times, device: torch.device, strides: Strides | None = None) -> None:
    """As a race among those that finished. One that failed gets another chance, since the cause may pass."""
    finished = {entrant: time for entrant, time in times.items() if time < inf}
    if plans := {kernel.name: Plan.single(kernel) for kernel in finished if kernel}:
        _record(problem, list(finished), device, strides).save(list(finished.values()), plans)


def winner(times: Times) -> Kernel | None:
    """ATen, if nothing finished."""
    return timer.fastest(times) if min(times.values(), default=inf) < inf else None


def is_forfeited(times: Times) -> bool:
    """Whether nothing was timed, or kernels of ours entered and none finished."""
    return not times or min((time for kernel, time in times.items() if kernel), default=0) == inf


def warn_untimed(reason: TuningError) -> None:
    log.warn_once(
        f"some GEMMs are not tuned, because {reason}. "
        "The cost model chooses a kernel for those with a quantised or 2:4 weight, and ATen runs the others"
    )


def _record(
    problem: Problem, entrants: Sequence[Kernel | None], device: torch.device, strides: Strides | None
) -> Record:
    operands = "" if strides is None else f"static, with strides {strides}" if strides else "static"
    return Record(problem, [kernel.name if kernel else "aten" for kernel in entrants], device, operands)


@torch.no_grad()
def _race(
    spec: GemmSpec, problem: Problem, entrants: Sequence[Kernel | None], device: torch.device, *strides: Sequence[int]
) -> Times:
    operands, out = RandomOperands(spec, device)(problem), empty_output(spec, problem, device)
    operands[: len(strides)] = map(with_strides, operands, strides)
    places = weight_places(spec)
    trial = Trial(spec, operands, out)

    def contender(run: Callable[..., None]) -> timer.Contender:
        return lambda *copy: run(*(dict(enumerate(operands)) | dict(zip(places, copy, strict=True))).values(), out=out)

    runs = {kernel: trial.admit(kernel) if kernel else partial(fallback.run, spec) for kernel in entrants}
    contenders = {kernel: contender(run) for kernel, run in runs.items() if run}
    copies = timer.weight_copies([operands[place] for place in places], problem.m)
    return dict.fromkeys(entrants, inf) | timer.rank(contenders, copies)
