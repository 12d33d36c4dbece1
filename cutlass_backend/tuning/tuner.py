"""Races kernels, and perhaps ATen, at one size."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

import torch

from cutlass_backend import families, log
from cutlass_backend.runtime import aten
from cutlass_backend.runtime.operands import RandomOperands, empty_output
from cutlass_backend.runtime.parts import weight_places
from cutlass_backend.runtime.trial import Trial
from cutlass_backend.spec import GemmSpec, Kernel, Plan, Problem
from cutlass_backend.tuning import timer
from cutlass_backend.tuning.records import Record

Times = dict[Kernel | None, float]  # microseconds; None stands for ATen, and inf for a failure


def recall(problem: Problem, entrants: Sequence[Kernel | None], device: torch.device) -> Times | None:
    times = _record(problem, entrants, device).load()
    return dict(zip(entrants, times, strict=True)) if times else None


def measure(spec: GemmSpec, problem: Problem, entrants: Sequence[Kernel | None], device: torch.device) -> Times:
    """Only a race in which nothing failed is remembered, since the cause may pass."""
    if times := recall(problem, entrants, device):
        return times
    try:
        times = _race(spec, problem, entrants, device)
    except torch.OutOfMemoryError:
        warn_no_memory()
        return dict.fromkeys(entrants, inf)
    if inf not in times.values():
        plans = {kernel.name: Plan.single(kernel) for kernel in entrants if kernel}
        _record(problem, entrants, device).save(list(times.values()), plans)
    return times


def winner(times: Times) -> Kernel | None:
    """ATen, if nothing finished."""
    best = min(times, key=times.__getitem__)
    return best if times[best] < inf else None


def warn_no_memory() -> None:
    log.warn_once("there is too little free GPU memory to tune some GEMMs, so ATen runs them")


def _record(problem: Problem, entrants: Sequence[Kernel | None], device: torch.device) -> Record:
    return Record(problem, [kernel.name if kernel else "aten" for kernel in entrants], device)


@torch.no_grad()
def _race(spec: GemmSpec, problem: Problem, entrants: Sequence[Kernel | None], device: torch.device) -> Times:
    families.start_builds(filter(None, entrants))
    operands, out = RandomOperands(spec, device)(problem), empty_output(spec, problem, device)
    places = weight_places(spec)
    trial = Trial(spec, operands, out)

    def contender(run: Callable[..., None]) -> timer.Contender:
        return lambda *copy: run(*(dict(enumerate(operands)) | dict(zip(places, copy, strict=True))).values(), out=out)

    runs = {kernel: trial.admit(kernel) if kernel else partial(aten.run, spec) for kernel in entrants}
    admitted = {kernel: contender(run) for kernel, run in runs.items() if run}
    copies = timer.weight_copies([operands[place] for place in places], problem.m)
    return dict.fromkeys(entrants, inf) | timer.rank(admitted, copies)
