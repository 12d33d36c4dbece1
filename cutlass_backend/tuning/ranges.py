"""Tunes a GEMM whose M is not known: a winner for each range of M, from one small pool of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from math import inf
from statistics import geometric_mean

import torch

from cutlass_backend import families, settings
from cutlass_backend.families import stock
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Family, GemmSpec, Gpu, Kernel, Plan, Problem, Range
from cutlass_backend.tuning import tuner

# A range is tuned at its upper end, since a smaller M never needs more tiles. The steps are
# finest where a GEMM takes only a few waves, and one more tile can cost a whole wave.
_BOUNDS = (
    *(8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768),
    *(1024, 1280, 1536, 2048, 2560, 3072, 4096, 6144, 8192),
)
_NARROWEST_TILE = 4  # which only quantised weights have
_TALLEST_TILE = 256
_DECODING_M = 16
_MANY_WAVES = 2**26  # output elements
_POOL_MULTIPLE = 3
_ENTRANTS_PER_RANGE = 4


def bounds(spec: GemmSpec, n: int, max_m: float = inf, batches: int = 1) -> list[int]:
    """The upper ends of the ranges. They stop where a larger M would have the same winner."""
    kept, tall = [], max(_TALLEST_TILE, 1024 // max(batches, 1))
    for bound in (_NARROWEST_TILE, *_BOUNDS) if spec.weights else _BOUNDS:
        kept.append(bound)
        if bound >= max_m or (bound >= tall and bound * n * batches >= _MANY_WAVES):
            break
    return kept


@dataclass
class RangeTuning:
    """Starts its builds when it is made, and races when a result is first asked for."""

    spec: GemmSpec
    problems: Sequence[Problem]
    device: torch.device
    with_aten: bool

    def __post_init__(self) -> None:
        self._gpu = gpu_of(self.device)
        # Builds start in the order of the races, so that the early races overlap the late builds.
        families.start_builds(families.candidates(self.spec, self.problems[0], self._gpu))
        self.pool = shared_candidates(self.spec, self.problems, self._gpu)
        self._races = [(problem, self._entrants(problem)) for problem in self.problems]
        families.start_builds(kernel for _, entrants in self._races for kernel in entrants if kernel)

    @cached_property
    def _times(self) -> list[tuner.Times]:
        return [tuner.measure(self.spec, problem, entrants, self.device) for problem, entrants in self._races]

    def _entrants(self, problem: Problem) -> list[Kernel | None]:
        own = [kernel for kernel in families.candidates(self.spec, problem, self._gpu) if kernel in self.pool]
        able = [x for x in self.pool if x.family is Family.LEAN or stock.suits(x, problem, self._gpu)]
        ranked = sorted(able, key=lambda kernel: families.estimate_us(kernel, problem, self._gpu))
        # Each family has its own cost model, and so its own places.
        best = ([kernel for kernel in ranked if kernel.family is family][:_ENTRANTS_PER_RANGE] for family in Family)
        return [*dict.fromkeys(chain(own, *best)), *[None] * self.with_aten]

    @property
    def plan(self) -> Plan:
        ranges = [
            Range(problem.m, tuner.winner(times)) for problem, times in zip(self.problems, self._times, strict=True)
        ]
        return Plan(self.spec, tuple(list(run)[-1] for _, run in groupby(ranges, lambda each: each.kernel)))

    @property
    def is_whole(self) -> bool:
        """Whether every entrant finished every race."""
        return all(inf not in times.values() for times in self._times)

    @property
    def mean_us(self) -> float:
        """The winners' geometric mean over the ranges."""
        return self._mean(lambda times: min(times.values()))

    @property
    def aten_mean_us(self) -> float:
        return self._mean(lambda times: times.get(None, inf))

    def _mean(self, pick: Callable[[tuner.Times], float]) -> float:
        """Leaves out ranges in which nothing finished, as when their operands did not fit. ATen runs those."""
        return geometric_mean([pick(times) for times in self._times if min(times.values()) < inf] or [inf])


def shared_candidates(spec: GemmSpec, problems: Sequence[Problem], gpu: Gpu) -> list[Kernel]:
    wishes = [families.candidates(spec, problem, gpu) for problem in problems]
    by_family = ([[kernel for kernel in wished if kernel.family is family] for wished in wishes] for family in Family)
    return [kernel for own in by_family for kernel in _pool(own, problems)]


def _pool(wishes: Sequence[Sequence[Kernel]], problems: Sequence[Problem]) -> list[Kernel]:
    """Gives each problem one of its own candidates, then a second, and so on until the pool is full.

    Decoding runs most often and is hardest to predict, so it starts with more: the first problem has all its own.
    """
    decoding = [wished for wished, problem in zip(wishes, problems, strict=True) if problem.m <= _DECODING_M]
    pool = list(dict.fromkeys(chain(wishes[0], *(wished[:_ENTRANTS_PER_RANGE] for wished in decoding))))
    for served in range(_ENTRANTS_PER_RANGE):
        for wished in wishes:
            missing = [kernel for kernel in wished if kernel not in pool]
            is_full = served and len(pool) >= _POOL_MULTIPLE * settings.candidates()
            if missing and len(wished) - len(missing) <= served and not is_full:
                pool.append(missing[0])
    return pool
