"""Tunes a GEMM whose M is not known: a winner for each range of M, from one small pool of kernels."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, starmap
from math import inf
from statistics import geometric_mean

import torch

from cutlass_backend import settings
from cutlass_backend.autotune import pins, tuner
from cutlass_backend.autotune.entrants import Entrants, Settled, admitted, trusted
from cutlass_backend.kernels import Kernel, Plan, Range, registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem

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
class Lineup:
    """Who may run each range. It needs no device."""

    spec: GemmSpec
    problems: Sequence[Problem]
    gpu: Gpu
    is_deterministic: bool

    @property
    def is_open(self) -> bool:
        """Whether M may go beyond the last range."""
        last = self.problems[-1]
        return last.m >= bounds(self.spec, last.n, batches=last.batches)[-1]

    @cached_property
    def spans(self) -> dict[int, Entrants]:
        """By the largest M of each. They are the ranges, cut wherever a pin starts or stops."""
        tops = [problem.m for problem in self.problems]
        edges = {edge for problem in self.problems for edge in pins.edges(problem)}
        if not self.is_open:
            edges = {edge for edge in edges if edge < tops[-1]}
        beyond = [max(edges) + 1] if edges and max(edges) >= tops[-1] else []
        spans = {}
        for m in sorted({*tops, *edges, *beyond}):
            size = self.problems[bisect_left(tops[:-1], m)]
            pin = pins.find(self.spec, size._replace(m=m), self.gpu.arch)
            spans[m] = Entrants(self.spec, size, self.gpu, self.is_deterministic, pin)
        return spans

    @cached_property
    def pool(self) -> list[Kernel]:
        return shared_candidates(self.spec, self.problems, self.gpu)

    @cached_property
    def to_build(self) -> list[Kernel]:
        wanted = (self.racers(x.size) if x.needs_race else x.to_build() for x in self.spans.values())
        return list(dict.fromkeys(chain.from_iterable(wanted)))

    def racers(self, problem: Problem) -> list[Kernel]:
        own = [kernel for kernel in registry.candidates(self.spec, problem, self.gpu) if kernel in self.pool]
        able = [x for x in self.pool if x.can_run(problem, self.gpu)]
        ranked = sorted(able, key=lambda kernel: registry.estimate_us(kernel, problem, self.gpu))
        # Each family has its own cost model, and so its own places.
        best = ([kernel for kernel in ranked if kernel.family is family][:_ENTRANTS_PER_RANGE] for family in Family)
        return list(dict.fromkeys(chain(own, *best)))


@dataclass
class RangeTuning:
    """Starts its builds when it is made, and races when a result is first asked for."""

    spec: GemmSpec
    problems: Sequence[Problem]
    device: torch.device
    with_aten: bool
    is_deterministic: bool = False

    def __post_init__(self) -> None:
        self.lineup = Lineup(self.spec, self.problems, gpu_of(self.device), self.is_deterministic)
        registry.start_builds(next(iter(self.lineup.spans.values())).to_build())  # while the others are ranked
        registry.start_builds(self.lineup.to_build)

    @property
    def is_contested(self) -> bool:
        """Whether races decide every range, so that the whole may also lose one to ATen."""
        return all(span.needs_race for span in self.lineup.spans.values())

    @cached_property
    def winners(self) -> dict[int, Kernel | None]:
        """By span."""
        return {m: self._winner(m) for m in self.lineup.spans}

    @property
    def plan(self) -> Plan:
        ranges = starmap(Range, self.winners.items())
        return Plan(self.spec, tuple(list(run)[-1] for _, run in groupby(ranges, lambda each: each.kernel)))

    @property
    def is_whole(self) -> bool:
        """Whether every pin was honoured, and every entrant finished every race."""
        as_wished = all(span.went_as_wished(self._settled[m]) for m, span in self.lineup.spans.items())
        return as_wished and all(times and inf not in times.values() for times in self._times.values())

    def is_forfeited(self, m: int) -> bool:
        """Whether ATen has this span only because our kernels failed."""
        span = self.lineup.spans[m]
        if settled := self._settled[m]:
            return span.is_forfeit(settled.kernel)
        return tuner.is_forfeited(self._times[span.size])

    @property
    def mean_us(self) -> float:
        """The winners' geometric mean over the ranges."""
        return self._mean(lambda times: min(times.values()))

    @property
    def aten_mean_us(self) -> float:
        return self._mean(lambda times: times.get(None, inf))

    def _winner(self, m: int) -> Kernel | None:
        span = self.lineup.spans[m]
        if settled := self._settled[m]:
            return settled.kernel
        return tuner.winner(times) if (times := self._times[span.size]) else span.untimed(self.device)

    def _mean(self, pick: Callable[[tuner.Times], float]) -> float:
        """Leaves out ranges in which nothing finished, as when their operands did not fit."""
        timed = [times for times in self._times.values() if min(times.values(), default=inf) < inf]
        return geometric_mean(list(map(pick, timed)) or [inf])

    @cached_property
    def _settled(self) -> dict[int, Settled | None]:
        return {m: span.settle(self.device) for m, span in self.lineup.spans.items()}

    @cached_property
    def _times(self) -> dict[Problem, tuner.Times]:
        sizes = [span.size for m, span in self.lineup.spans.items() if not self._settled[m]]
        races = {size: [*self.lineup.racers(size), *[None] * self.with_aten] for size in sizes}
        for size, entrants in races.items():  # first, or a kernel that fails at one size could have won at another
            if not tuner.recall(size, entrants, self.device):
                admitted(trusted(entrants, self.device), size, self.device)
        return {size: tuner.measure(self.spec, size, entrants, self.device) for size, entrants in races.items()}


def shared_candidates(spec: GemmSpec, problems: Sequence[Problem], gpu: Gpu) -> list[Kernel]:
    wishes = [registry.candidates(spec, problem, gpu) for problem in problems]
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
