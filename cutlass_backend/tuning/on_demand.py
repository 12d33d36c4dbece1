"""Tunes each range of M when an eager call first reaches it."""

from bisect import bisect_left
from functools import lru_cache

import torch

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher
from cutlass_backend.spec import Family, GemmSpec, Plan, Problem, Range
from cutlass_backend.tuning import ranges, tuner


def dispatcher(spec: GemmSpec, problem: Problem, device: torch.device) -> Dispatcher:
    """Raises UnsupportedError, having run nothing."""
    m, n, k, batches = problem
    able = tuple(families.serving(spec, problem, gpu_of(device).arch))
    bounds = ranges.bounds(spec, n, batches=batches)
    # In a weight's gradient it is K that follows the batch, so it gets ranges too.
    tuned_k = k if spec.a_is_k_major else 1 << (k - 1).bit_length()
    return _tune(spec, Problem(bounds[bisect_left(bounds[:-1], m)], n, tuned_k, batches), able, device)


@lru_cache(maxsize=4096)
def _tune(spec: GemmSpec, problem: Problem, able: tuple[Family, ...], device: torch.device) -> Dispatcher:
    """`able` are the families that take the call's own size, which may be more ragged than `problem`."""
    entrants = [kernel for kernel in families.candidates(spec, problem, gpu_of(device)) if kernel.family in able]
    if torch.cuda.is_current_stream_capturing() and not tuner.recall(problem, entrants, device):
        raise UnsupportedError("this shape was first seen during CUDA graph capture; run it once beforehand")
    best = tuner.winner(tuner.measure(spec, problem, entrants, device))
    return Dispatcher(Plan(spec, (Range(problem.m, best),)), has_won=True)
