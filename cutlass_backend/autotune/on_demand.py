"""Chooses a kernel for each range of M when an eager call first reaches it.

Nothing is timed: that would stall the caller, take memory, and capture CUDA graphs while other threads use the GPU.
"""

from contextlib import suppress
from dataclasses import replace

import torch

from cutlass_backend.autotune import jobs
from cutlass_backend.autotune.tuner import Outcome, Search, Tuner
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.kernels import Plan, Range
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Backoff, Dispatcher, Launch
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.standalone import worker

_launches: dict[tuple[Search, torch.device], Launch] = {}
_started: set[tuple[GemmSpec, Problem, torch.device]] = set()
_validated: set[tuple[Search, torch.device]] = set()  # the pools, each by a search whose M is zero


def start_builds(spec: GemmSpec, problem: Problem, device: torch.device) -> None:
    """Builds and validates, in the background, what eager calls will need at any M. They report any failure."""
    if (key := (spec, problem, device)) not in _started:
        _started.add(key)
        with suppress(CutlassBackendError):
            tuner = _tuner(spec, problem, device)
            worker.start_build()
            tuner.prepare(device, is_timed=False)


def dispatcher(spec: GemmSpec, problem: Problem, device: torch.device) -> Launch:
    """Raises UnsupportedError, having run nothing."""
    tuner = _tuner(spec, problem, device)
    (search,) = tuner.searches.values()
    jobs.record(tuner.job, topic=search)
    if (search, device) not in _launches:
        if (pool := (replace(search, size=search.size._replace(m=0)), device)) not in _validated:
            tuner.validate_pool(device)
            _validated.add(pool)
        outcome = tuner.without_timing(device)
        _launches[search, device] = (
            _bind(tuner, outcome) if outcome.used_preferred_kernel else _Retrying(tuner, outcome)
        )
    return _launches[search, device]


def forget() -> None:
    """Makes later calls choose again."""
    _launches.clear()
    _started.clear()
    _validated.clear()


def _tuner(spec: GemmSpec, problem: Problem, device: torch.device) -> Tuner:
    job = jobs.Job(jobs.Way.EAGER, spec, (problem,), is_deterministic=torch.are_deterministic_algorithms_enabled())
    return Tuner(job, gpu_of(device))


def _bind(tuner: Tuner, outcome: Outcome) -> Dispatcher:
    return Dispatcher(Plan(tuner.job.spec, (Range(max(tuner.searches), outcome.kernel),)), has_won=True)


class _Retrying:
    """Runs another kernel, or ATen, until the preferred one works. Its build may have met a full disk, for example."""

    def __init__(self, tuner: Tuner, outcome: Outcome) -> None:
        self._tuner, self._outcome, self._backoff = tuner, outcome, Backoff()
        self._dispatcher = _bind(tuner, outcome)
        self._has_run = False

    def __call__(self, *operands: torch.Tensor, out: torch.Tensor) -> None:
        if self._has_run and not self._outcome.used_preferred_kernel and self._backoff.is_due():
            self._outcome = self._tuner.without_timing(out.device)
            self._dispatcher = _bind(self._tuner, self._outcome)
        self._has_run = True
        self._dispatcher(*operands, out=out)
