"""Does a job ahead of time, so that the program which has it finds its kernels and records in the cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from cutlass_backend.autotune import entrants, on_demand, ranges, tuner
from cutlass_backend.autotune.entrants import Entrants
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.pins import Shapes
from cutlass_backend.kernels import Kernel
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import Strided, dense_spec
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem
from cutlass_backend.spec.shapes import MAX_EXTENT


class Winner(NamedTuple):
    shapes: Shapes
    spec: GemmSpec
    kernel: Kernel | None  # None stands for ATen
    is_by_forfeit: bool  # ATen has it only because our kernels failed, so it must not be pinned


def jobs_for(spec: GemmSpec, shapes: Shapes, arch: Arch, is_deterministic: bool) -> list[Job]:
    """Those of a linear layer, compiled and eager. Several M make it symbolic. Raises UnsupportedError."""
    largest, with_aten = shapes.largest, not (spec.weights or spec.sparse or spec.operands)
    if with_aten:  # a dense layer is read where it is, so K decides its alignment
        m, n, k, _ = largest
        m = min(m, 2)  # a range may be open
        spec = dense_spec(spec.dtype, Strided((m, k), (k, 1), 0), Strided((k, n), (1, k), 0), arch, spec.epilogue)
    way, compiled, eager = Way.STATIC, [largest], [largest]
    if shapes.width:
        way, compiled = Way.SYMBOLIC, [largest._replace(m=m) for m in ranges.bounds(spec, largest.n, largest.m)]
        eager = [problem for problem in compiled if problem.m >= shapes.min_m] or compiled[-1:]
    return [
        Job(way, spec, tuple(compiled), with_aten, is_deterministic),
        *(Job(Way.EAGER, spec, (problem,), False, is_deterministic) for problem in eager),
    ]


def to_build(job: Job, gpu: Gpu) -> list[Kernel]:
    """Raises UnsupportedError."""
    spec, problem = job.spec, job.problems[0]
    match job.way:
        case Way.EAGER:
            return on_demand.entrants_of(spec, problem, gpu, job.is_deterministic).to_build()
        case Way.STATIC:
            return Entrants.at(spec, problem, gpu, job.is_deterministic).to_build()
        case Way.SYMBOLIC:
            return ranges.Lineup(spec, job.problems, gpu, job.is_deterministic).to_build
    return entrants.unfused(spec, problem, gpu)


def tune(job: Job, device: torch.device) -> list[Winner]:
    """Checks and times whatever has no record yet."""
    match job.way:
        case Way.EAGER:
            return [_eager(job, device)]
        case Way.STATIC:
            return [_static(job, device)]
        case Way.SYMBOLIC:
            return list(_symbolic(job, device))
    tuner.measure(job.spec, job.problems[0], to_build(job, gpu_of(device)), device)
    return []  # only the fused GEMM's own race can say whether it runs


def _eager(job: Job, device: torch.device) -> Winner:
    field = on_demand.entrants_of(job.spec, job.problems[0], gpu_of(device), job.is_deterministic)
    bounds = ranges.bounds(job.spec, field.size.n, batches=field.size.batches)
    below = max((m for m in bounds if m < field.size.m), default=0)
    shapes = field.pin.shapes if field.pin else _above(below, field.size, is_open=field.size.m == bounds[-1])
    if settled := field.settle(device):
        kernel = settled.kernel
    else:
        kernel = tuner.winner(tuner.measure(job.spec, field.size, field.candidates(), device))
    return Winner(shapes, job.spec, kernel, field.is_forfeit(kernel))


def _static(job: Job, device: torch.device) -> Winner:
    (problem,) = job.problems
    field = Entrants.at(job.spec, problem, gpu_of(device), job.is_deterministic)
    if settled := field.settle(device):
        return Winner(Shapes(problem.m, problem), job.spec, settled.kernel, field.is_forfeit(settled.kernel))
    times = tuner.measure(job.spec, problem, [*field.candidates(), *[None] * job.with_aten], device, job.strides)
    return Winner(Shapes(problem.m, problem), job.spec, tuner.winner(times), tuner.is_forfeited(times))


def _symbolic(job: Job, device: torch.device) -> Iterator[Winner]:
    tuning = ranges.RangeTuning(job.spec, job.problems, device, job.with_aten, job.is_deterministic)
    lineup, below = tuning.lineup, 0
    for m, kernel in tuning.winners.items():
        is_open = lineup.is_open and m == max(lineup.spans)
        yield Winner(
            _above(below, lineup.spans[m].size._replace(m=m), is_open), job.spec, kernel, tuning.is_forfeited(m)
        )
        below = m


def _above(m: int, largest: Problem, is_open: bool) -> Shapes:
    return Shapes(m + 1, largest._replace(m=MAX_EXTENT) if is_open else largest)
