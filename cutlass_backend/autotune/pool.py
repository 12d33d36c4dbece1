"""The ranges into which a GEMM's M is cut, and the small pool of kernels that serves all of them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from math import inf, log

from cutlass_backend import settings
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem

# A range is tuned at its upper end, since a smaller M never needs more tiles. The steps are
# finest where a GEMM takes only a few waves, and one more tile can cost a whole wave.
_BOUNDS = (
    *(8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768),
    *(1024, 1280, 1536, 2048, 2560, 3072, 4096, 6144, 8192),
)
_NARROWEST_TILE = 4  # which only quantised weights have
_TALLEST_TILE = 256
_MANY_WAVES = 2**26  # output elements
_MAX_ROWS_PER_GROUP = 512

_DECODING_M = 16
_LEAST_GAIN = 0.002  # in the geometric mean over the ranges, for which one more kernel is built
_UNTIMED_MULTIPLE, _TIMED_MULTIPLE = 1.5, 2  # of the number of candidates for a static shape
_CHOICES_PER_RANGE = 4
_MODEL_ERROR = 1.3  # a kernel whose estimate is this far behind the best is not timed

Ranked = tuple[tuple[Problem, tuple[Kernel, ...]], ...]  # the upper end of each range, with its own candidates


def bounds(spec: GemmSpec, n: int, max_m: float = inf, batches: int = 1) -> list[int]:
    """The upper ends of the ranges of M. They stop where a larger M would have the same winner."""
    if spec.grouped:  # M counts the rows of all groups
        steps, tall = [2**power for power in range(2, 31)], _MAX_ROWS_PER_GROUP * batches
        return [m for m in steps if m == steps[0] or m // 2 < min(max_m, tall)]
    kept, tall = [], max(_TALLEST_TILE, 1024 // max(batches, 1))
    for bound in (_NARROWEST_TILE, *_BOUNDS) if spec.weights else _BOUNDS:
        kept.append(bound)
        if bound >= max_m or (bound >= tall and bound * n * batches >= _MANY_WAVES):
            break
    return kept


def ranges(spec: GemmSpec, problem: Problem, max_m: float = inf) -> list[Problem]:
    """The problem at the upper end of each range of its M."""
    return [problem._replace(m=m) for m in bounds(spec, problem.n, max_m, problem.batches)]


def pool_for(problems: Sequence[Problem], gpu: Gpu, candidates: Callable[[Problem], list[Kernel]]) -> "Pool":
    """The pool for the ranges that end at these problems. Raises UnsupportedError."""
    return _cached_pool(tuple((x, tuple(candidates(x))) for x in problems), gpu, settings.candidates())


class Pool:
    """`untimed` has the few kernels that the cost model needs for all ranges. `timed` adds others for the tuner."""

    def __init__(self, ranked: Ranked, gpu: Gpu, count: int) -> None:
        self._gpu, self._own = gpu, dict(ranked)
        self._choices: dict[Problem, list[Kernel]] = {}
        # Each family has its own cost model, so their estimates are never compared.
        families = [[(x, [k for k in own if k.family is family]) for x, own in ranked] for family in Family]
        families = [each for each in families if any(own for _, own in each)]
        covers = [self._cover([k for _, own in each for k in own], count) for each in families]
        self.untimed = covers[0]
        self.timed = [k for cover, each in zip(covers, families, strict=True) for k in _widened(cover, each, count)]

    def best(self, problem: Problem) -> Kernel | None:
        """The cost model's choice for one range."""
        return next(iter(self._by_estimate(self.untimed, problem)), None)

    def choices(self, problem: Problem) -> list[Kernel]:
        """The kernels that are worth timing in one range, the cost model's choice first."""
        if problem not in self._choices:
            found = [self.best(problem), *(x for x in self._own[problem] if x in self.timed)]
            for family in Family:
                us = self._by_estimate([x for x in self.timed if x.family is family], problem)
                found += [x for x in us if us[x] <= _MODEL_ERROR * min(us.values())][:_CHOICES_PER_RANGE]
            self._choices[problem] = list(dict.fromkeys(filter(None, found)))
        return self._choices[problem]

    def _by_estimate(self, kernels: Sequence[Kernel], problem: Problem) -> dict[Kernel, float]:
        """Those that can run the problem, fastest first."""
        us = ((x, self._estimate(x, problem)) for x in kernels)
        return {x: time for x, time in sorted(us, key=lambda item: item[1]) if time < inf}

    def _estimate(self, kernel: Kernel, problem: Problem) -> float:
        return registry.estimate_us(kernel, problem, self._gpu) if kernel.can_run(problem, self._gpu) else inf

    def _cover(self, kernels: Sequence[Kernel], count: int) -> list[Kernel]:
        """Keeps adding the kernel that most lowers the geometric mean of the ranges' estimates."""
        problems, cannot_run = list(self._own), 100.0  # the logarithm of a time that any kernel beats
        logs = {x: [min(log(self._estimate(x, at)), cannot_run) for at in problems] for x in dict.fromkeys(kernels)}
        cover: list[Kernel] = []
        best = [cannot_run] * len(problems)
        while len(cover) < int(_UNTIMED_MULTIPLE * count):
            kernel = min(logs, key=lambda x: sum(map(min, best, logs[x])))
            improved = list(map(min, best, logs[kernel]))
            if sum(best) - sum(improved) < _LEAST_GAIN * len(problems):
                break
            cover.append(kernel)
            best = improved
        return cover


_cached_pool = lru_cache(maxsize=256)(Pool)


def _widened(cover: Sequence[Kernel], ranked: Sequence[tuple[Problem, Sequence[Kernel]]], count: int) -> list[Kernel]:
    """Gives each range one of its own candidates, then a second, and so on until the pool is full.

    Decoding runs most often and is hardest to predict, so it gets half of its candidates first.
    """
    decoding = (own[: (count + 1) // 2] for problem, own in ranked if problem.m <= _DECODING_M)
    pool = list(dict.fromkeys(chain(cover, *decoding)))
    for served in range(_CHOICES_PER_RANGE):
        for _, own in ranked:
            missing = [kernel for kernel in own if kernel not in pool]
            if missing and len(own) - len(missing) <= served and len(pool) < _TIMED_MULTIPLE * count:
                pool.append(missing[0])
    return pool
