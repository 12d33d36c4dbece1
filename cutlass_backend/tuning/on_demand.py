"""Tunes each range of M when an eager call first reaches it."""

from bisect import bisect_left
from functools import lru_cache

import torch

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher
from cutlass_backend.spec import GemmSpec, Gpu, Kernel, Plan, Problem, Range
from cutlass_backend.tuning import jobs, pins, ranges, tuner
from cutlass_backend.tuning.entrants import Entrants


def dispatcher(spec: GemmSpec, problem: Problem, device: torch.device) -> Dispatcher:
    """Raises UnsupportedError, having run nothing."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    entrants = entrants_of(spec, problem, gpu_of(device), is_deterministic)
    jobs.record(jobs.Job(jobs.Way.EAGER, spec, (problem,), is_deterministic=is_deterministic), topic=entrants)
    return _tune(entrants, device)


def entrants_of(spec: GemmSpec, problem: Problem, gpu: Gpu, is_deterministic: bool) -> Entrants:
    """They are the same throughout a range of M, pins aside. Raises UnsupportedError."""
    m, n, k, batches = problem
    able = tuple(families.serving(spec, problem, gpu.arch))
    bounds = ranges.bounds(spec, n, batches=batches)
    # In a weight's gradient it is K that follows the batch, so it gets ranges too.
    tuned_k = k if spec.a_is_k_major else 1 << (k - 1).bit_length()
    size = Problem(bounds[bisect_left(bounds[:-1], m)], n, tuned_k, batches)
    pin = pins.find(spec, problem if pins.covering(problem) else problem._replace(k=tuned_k), gpu.arch)
    return Entrants(spec, size, gpu, is_deterministic, pin, able)


def choose(entrants: Entrants, device: torch.device) -> Kernel | None:
    """Raises UnsupportedError."""
    if settled := entrants.settle(device):
        return settled.kernel
    kernels = entrants.candidates()
    if torch.cuda.is_current_stream_capturing() and not tuner.recall(entrants.size, kernels, device):
        raise UnsupportedError("this shape was first seen during CUDA graph capture; run it once beforehand")
    return tuner.winner(tuner.measure(entrants.spec, entrants.size, kernels, device))


@lru_cache(maxsize=4096)
def _tune(entrants: Entrants, device: torch.device) -> Dispatcher:
    return Dispatcher(Plan(entrants.spec, (Range(entrants.size.m, choose(entrants, device)),)), has_won=True)
