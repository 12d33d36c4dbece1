"""Chooses a kernel for each range of M when an eager call first reaches it.

Nothing is timed: that would stall the caller, take memory, and capture CUDA graphs while other threads use the GPU.
"""

from bisect import bisect_left
from functools import lru_cache

import torch

from cutlass_backend.autotune import jobs, pins, ranges, tuner
from cutlass_backend.autotune.entrants import Entrants, Settled
from cutlass_backend.kernels import Plan, Range, registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Backoff, Dispatcher, Launch
from cutlass_backend.spec import GemmSpec, Gpu, Problem


def dispatcher(spec: GemmSpec, problem: Problem, device: torch.device) -> Launch:
    """Raises UnsupportedError, having run nothing."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    entrants = entrants_of(spec, problem, gpu_of(device), is_deterministic)
    jobs.record(jobs.Job(jobs.Way.EAGER, spec, (problem,), is_deterministic=is_deterministic), topic=entrants)
    return _launch(entrants, device)


def entrants_of(spec: GemmSpec, problem: Problem, gpu: Gpu, is_deterministic: bool) -> Entrants:
    """They are the same throughout a range of M, pins aside. Raises UnsupportedError."""
    m, n, k, batches = problem
    able = tuple(registry.serving(spec, problem, gpu.arch))
    bounds = ranges.bounds(spec, n, batches=batches)
    # In a weight's gradient it is K that follows the batch, so it gets ranges too.
    tuned_k = k if spec.a_is_k_major else 1 << (k - 1).bit_length()
    size = Problem(bounds[bisect_left(bounds[:-1], m)], n, tuned_k, batches)
    pin = pins.find(spec, problem if pins.covering(problem) else problem._replace(k=tuned_k), gpu.arch)
    return Entrants(spec, size, gpu, is_deterministic, pin, able)


def choose(entrants: Entrants, device: torch.device) -> Settled:
    """A pinned kernel, a recorded winner, or the cost model's choice. Raises UnsupportedError."""
    if settled := entrants.settle(device):
        return settled
    size, kernels = entrants.size, entrants.candidates()
    times = tuner.recall(size, kernels, device) or tuner.recall(size, kernels, device, strides=()) or {}
    return entrants.first_valid(list(dict.fromkeys(filter(None, [tuner.winner(times), *kernels]))), device)


@lru_cache(maxsize=4096)
def _launch(entrants: Entrants, device: torch.device) -> Launch:
    settled = choose(entrants, device)
    return _dispatcher(entrants, settled) if settled.is_first_choice else _StandIn(entrants, settled)


def _dispatcher(entrants: Entrants, settled: Settled) -> Dispatcher:
    return Dispatcher(Plan(entrants.spec, (Range(entrants.size.m, settled.kernel),)), has_won=True)


class _StandIn:
    """Runs another kernel, or ATen, until the first choice works. Its build may have met a full disk, for example."""

    def __init__(self, entrants: Entrants, settled: Settled) -> None:
        self._entrants, self._settled, self._backoff = entrants, settled, Backoff()
        self._dispatcher = _dispatcher(entrants, settled)
        self._has_run = False

    def __call__(self, *operands: torch.Tensor, out: torch.Tensor) -> None:
        if self._has_run and not self._settled.is_first_choice and self._backoff.is_due():
            self._settled = choose(self._entrants, out.device)
            self._dispatcher = _dispatcher(self._entrants, self._settled)
        self._has_run = True
        self._dispatcher(*operands, out=out)
