"""Tunes GEMMs ahead of time, so that a program finds its kernels and records in the cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from math import inf
from pathlib import Path
from typing import NamedTuple

import torch

from cutlass_backend import log, settings
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.pins import Shapes
from cutlass_backend.autotune.pool import bounds
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import BuildError, ToolchainError, TuningError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime import validation
from cutlass_backend.runtime.operands import Strided, dense_spec
from cutlass_backend.spec import Arch, GemmSpec
from cutlass_backend.spec.shapes import MAX_EXTENT
from cutlass_backend.standalone import runner

Progress = Callable[[str, int, int, str], None]  # takes a verb, the step's number, how many there are, and its subject
_SEPARATE_PROLOGUE_US = 2.5  # about what Inductor's kernel for a prologue adds to a CUDA graph


class Winner(NamedTuple):
    shapes: Shapes
    spec: GemmSpec
    kernel: Kernel | None  # None stands for ATen
    has_failed: bool  # our kernels failed or could not be timed, so it must not be pinned
    us: float  # infinite if it was not timed


def jobs_for(spec: GemmSpec, shapes: Shapes, arch: Arch, is_deterministic: bool) -> list[Job]:
    """The jobs of a linear layer, compiled and eager. Several M make it symbolic. Raises UnsupportedError."""
    largest, with_aten = shapes.largest, not (spec.weights or spec.sparse or spec.operands)
    if with_aten:  # a dense layer is read where it is, so K decides its alignment
        m, n, k, _ = largest
        m = min(m, 2)  # a range may be open
        spec = dense_spec(spec.dtype, Strided((m, k), (k, 1), 0), Strided((k, n), (1, k), 0), arch, spec.epilogue)
    way, compiled, eager = Way.STATIC, [largest], [largest]
    if shapes.width:
        way, compiled = Way.SYMBOLIC, [largest._replace(m=m) for m in bounds(spec, largest.n, largest.m)]
        eager = [problem for problem in compiled if problem.m >= shapes.min_m] or compiled[-1:]
    return [
        Job(way, spec, tuple(compiled), with_aten, is_deterministic),
        *(Job(Way.EAGER, spec, (problem,), False, is_deterministic) for problem in eager),
    ]


def build(tuners: Sequence[Tuner], progress: Progress) -> list[Kernel]:
    """Builds every kernel that the jobs need. A failure is raised only after the others have been built."""
    builds: dict[Kernel, Future[Path]] = {}
    for tuner in tuners:  # so that the first builds overlap the ranking of later jobs
        builds |= registry.start_builds([kernel for kernel in tuner.to_build if kernel not in builds])
    if settings.worker():
        try:
            runner.build_worker()  # which validates the kernels on the machine where they first run
        except (BuildError, ToolchainError) as error:
            log.warn_once(f"the worker was not built: {error}")
    kernels, failures = {future: kernel for kernel, future in builds.items()}, []
    for count, future in enumerate(as_completed(kernels), start=1):
        try:
            future.result()
            progress("built", count, len(builds), kernels[future].name)
        except BuildError as error:
            failures.append(error)
    if failures:
        raise BuildError(f"{len(failures)} of {len(builds)} kernels were not built: {failures[0]}")
    return list(builds)


def tune_all(tuners: Sequence[Tuner], device: torch.device, progress: Progress) -> list[Winner]:
    """Tunes every job, and starts again if a kernel failed validation, since it may have won an earlier job.

    Raises TuningError, after the other jobs are done, if none of our kernels finished at some size.
    """
    kernels, trusted = list(dict.fromkeys(kernel for tuner in tuners for kernel in tuner.to_build)), None
    winners: list[Winner] = []
    while trusted != (trusted := validation.not_rejected(kernels, device)):
        winners.clear()
        for count, tuner in enumerate(tuners, start=1):
            progress("tuning", count, len(tuners), f"{tuner.job.problems[-1]}, {tuner.job.way}")
            winners += tune(tuner, device)
    if lost := list(dict.fromkeys(str(x.shapes) for x in winners if x.has_failed)):
        raise TuningError(f"none of our kernels finished at {', '.join(lost)}; the warnings above say why")
    return [x for x in winners if not (x.spec.quantizes_activations and any(_loses_to(x, other) for other in winners))]


def _loses_to(fused: Winner, other: Winner) -> bool:
    """A pin would force a prologue, so there is none for one that is slower than its unfused form."""
    one, another = ((x.shapes, x.spec.gated, x.spec.parts, x.spec.b.dtype) for x in (fused, other))
    return one == another and not other.spec.prologue and other.us + _SEPARATE_PROLOGUE_US < fused.us < inf


def tune(tuner: Tuner, device: torch.device) -> list[Winner]:
    """Validates and times whatever has no record yet."""
    job, outcomes = tuner.job, tuner.tune(device).outcomes
    if job.way is Way.UNFUSED:  # only the autotuning of its fused GEMM can say whether it runs
        return []
    first = next(iter(tuner.searches.values()))
    tops = bounds(job.spec, first.size.n, batches=first.size.batches)
    below = {Way.STATIC: first.size.m - 1, Way.SYMBOLIC: 0}.get(
        job.way, max([0, *(m for m in tops if m < first.size.m)])
    )
    winners = []
    for m, outcome in outcomes.items():
        search, is_open = tuner.searches[m], tuner.is_open_ended and m == max(outcomes)
        shapes = Shapes(below + 1, search.size._replace(m=MAX_EXTENT if is_open else m))
        shapes = search.pin.shapes if search.pin and job.way is Way.EAGER else shapes
        winners.append(
            Winner(shapes, job.spec, outcome.kernel, outcome.has_failed, outcome.times.get(outcome.kernel, inf))
        )
        below = m
    return winners
