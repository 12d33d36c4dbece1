"""The one tuner: it chooses a kernel for each range of a GEMM's M, for compiles, eager calls and `warm` alike.

In each range the first of these decides: a pin, the cost model in deterministic mode, a tuning record, and timing.
A static shape has one range. The ranges of a symbolic M share a small pool of kernels, so that few are built.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from math import ceil, inf
from statistics import geometric_mean
from typing import NamedTuple

import torch

from cutlass_backend import settings
from cutlass_backend.autotune import measurement, pins
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.measurement import KernelMeasurement, Times
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import Kernel, Plan, Range, registry
from cutlass_backend.runtime import validation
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
_POOL_MULTIPLE = 3  # of the number of candidates for a static shape
_CHOICES_PER_RANGE = 4
_UNFUSED_SHARE = 3  # a GEMM without its epilogue gets one candidate for this many of the fused kernel's


def bounds(spec: GemmSpec, n: int, max_m: float = inf, batches: int = 1) -> list[int]:
    """The upper ends of the ranges of M. They stop where a larger M would have the same winner."""
    kept, tall = [], max(_TALLEST_TILE, 1024 // max(batches, 1))
    for bound in (_NARROWEST_TILE, *_BOUNDS) if spec.weights else _BOUNDS:
        kept.append(bound)
        if bound >= max_m or (bound >= tall and bound * n * batches >= _MANY_WAVES):
            break
    return kept


class Outcome(NamedTuple):
    """What runs one range."""

    kernel: Kernel | None  # None stands for ATen
    used_preferred_kernel: bool = True  # False if a pin was not honoured or a kernel failed, so a retry may differ
    has_failed: bool = False  # True if nothing could be timed, or if ATen runs only because all our kernels failed
    times: Times = {}  # noqa: RUF012


@dataclass(frozen=True)
class Search:
    """The kernels that may run one range of M."""

    spec: GemmSpec
    size: Problem  # at which kernels are ranked, validated and timed
    gpu: Gpu
    is_deterministic: bool = False
    pin: pins.Pin | None = None
    families: tuple[Family, ...] = tuple(Family)  # those that take the call's own size, which may be more ragged

    @property
    def needs_timing(self) -> bool:
        """False if a pin or deterministic mode decides. A pin that cannot be honoured still leads to timing."""
        return not (self.pin or self.is_deterministic)

    def candidates(self) -> list[Kernel]:
        """In the cost model's order. Raises UnsupportedError."""
        ranked = registry.ranked_without_cache if self.is_deterministic else registry.candidates
        return [kernel for kernel in ranked(self.spec, self.size, self.gpu) if kernel.family in self.families]

    def decide(self, device: torch.device) -> Outcome | None:
        """The validated choice of a pin or of deterministic mode, or None if neither applies."""
        if self.pin:
            try:
                return Outcome(self._pinned(self.pin, device))
            except UnsupportedError as reason:
                self.pin.warn(reason)
        return self.first_valid(self.candidates(), device) if self.is_deterministic else None

    def first_valid(self, kernels: Sequence[Kernel], device: torch.device) -> Outcome:
        """The first kernel that passes validation. Later ones are not built."""
        ranked = validation.not_rejected(kernels, device)
        best = next((kernel for kernel in ranked if validation.validated([kernel], self.size, device)), None)
        return Outcome(best, not self.pin and [best] == ranked[:1], has_failed=best is None)

    def when_untimed(self, device: torch.device) -> Kernel | None:
        """What runs if timing is not possible. ATen would make a compressed weight dense, and need more memory."""
        return self.first_valid(self.candidates(), device).kernel if self.spec.is_compressed else None

    def _pinned(self, pin: pins.Pin, device: torch.device) -> Kernel | None:
        if kernel := pin.kernel(self.spec, self.gpu.arch):
            registry.serving(self.spec, self.size, self.gpu.arch, kernel.family)
            if kernel.family not in self.families or not kernel.can_run(self.size, self.gpu):
                raise UnsupportedError("its kernel cannot run this size on this GPU")
            if not validation.validated([kernel], self.size, device):
                raise UnsupportedError("its kernel is denied, cannot be built, or failed validation")
        return kernel


@dataclass(frozen=True)
class Tuning:
    """The tuner's result."""

    spec: GemmSpec
    outcomes: dict[int, Outcome]  # by the largest M of each range

    @property
    def plan(self) -> Plan:
        runs = groupby((Range(m, x.kernel) for m, x in self.outcomes.items()), lambda each: each.kernel)
        return Plan(self.spec, tuple(list(run)[-1] for _, run in runs))

    @property
    def used_preferred_kernels(self) -> bool:
        return all(x.used_preferred_kernel for x in self.outcomes.values())

    @property
    def mean_us(self) -> float:
        """The winners' geometric mean over the ranges."""
        return self._mean(lambda times: min(times.values()))

    @property
    def aten_mean_us(self) -> float:
        return self._mean(lambda times: times.get(None, inf))

    def _mean(self, pick: Callable[[Times], float]) -> float:
        """Leaves out ranges in which nothing finished, as when their operands did not fit."""
        timed = [x.times for x in self.outcomes.values() if min(x.times.values(), default=inf) < inf]
        return geometric_mean(list(map(pick, timed)) or [inf])


@dataclass
class Tuner:
    """Only `tune` and `without_timing` need a device. All of it raises UnsupportedError if no kernel serves the job."""

    job: Job
    gpu: Gpu
    searches: dict[int, Search] = field(init=False)  # by the largest M of each range

    def __post_init__(self) -> None:
        job, size = self.job, self.job.problems[0]
        if job.way is Way.SYMBOLIC:
            self.searches = {m: self._search(at, at._replace(m=m)) for m, at in self._ranges_cut_by_pins().items()}
        elif job.way is Way.EAGER:
            self.searches = {(search := self._eager_search()).size.m: search}
        else:
            self.searches = {
                size.m: Search(job.spec, size, self.gpu) if job.way is Way.UNFUSED else self._search(size, size)
            }

    @property
    def needs_timing(self) -> bool:
        """Whether timing decides every range."""
        return all(search.needs_timing for search in self.searches.values())

    @property
    def is_open_ended(self) -> bool:
        """Whether its last range also serves any larger M."""
        last = self.job.problems[-1] if self.job.way is Way.SYMBOLIC else self.searches[max(self.searches)].size
        return self.job.way is not Way.STATIC and last.m >= bounds(self.job.spec, last.n, batches=last.batches)[-1]

    @cached_property
    def to_build(self) -> list[Kernel]:
        """The kernels that tuning needs if nothing fails."""

        def wanted(search: Search) -> list[Kernel | None]:
            if search.pin:
                return [search.pin.kernel(search.spec, self.gpu.arch)]
            return [*(search.candidates()[:1] if search.is_deterministic else self.candidates(search))]

        return list(filter(None, dict.fromkeys(chain.from_iterable(map(wanted, self.searches.values())))))

    def start_builds(self) -> None:
        first = next(iter(self.searches.values()))
        if len(self.searches) > 1 and first.needs_timing:
            registry.start_builds(first.candidates())  # while the other ranges are ranked
        registry.start_builds(self.to_build)

    def candidates(self, search: Search) -> list[Kernel]:
        """The kernels that are timed in one range."""
        if self.job.way is Way.UNFUSED:
            count = ceil(settings.candidates() / _UNFUSED_SHARE)
            return registry.candidates(search.spec, search.size, self.gpu, count, family=Family.LEAN)
        if self.job.way is not Way.SYMBOLIC:
            return search.candidates()
        own = [kernel for kernel in registry.candidates(search.spec, search.size, self.gpu) if kernel in self.pool]
        able = [kernel for kernel in self.pool if kernel.can_run(search.size, self.gpu)]
        ranked = sorted(able, key=lambda kernel: registry.estimate_us(kernel, search.size, self.gpu))
        # Each family has its own cost model, so their estimates are not compared.
        best = ([kernel for kernel in ranked if kernel.family is family][:_CHOICES_PER_RANGE] for family in Family)
        return list(dict.fromkeys(chain(own, *best)))

    @cached_property
    def pool(self) -> list[Kernel]:
        """The kernels that the ranges of a symbolic M share."""
        ranked = [registry.candidates(self.job.spec, problem, self.gpu) for problem in self.job.problems]
        by_family = ([[kernel for kernel in each if kernel.family is family] for each in ranked] for family in Family)
        return [kernel for own in by_family for kernel in _pool(own, self.job.problems)]

    def tune(self, device: torch.device) -> Tuning:
        """Validates and times whatever has no record yet."""
        spec, strides = self.job.spec, self.job.strides if self.job.way is Way.STATIC else None
        decided = {m: search.decide(device) for m, search in self.searches.items()}
        open_searches = [search for m, search in self.searches.items() if not decided[m]]
        choices = {x.size: [*self.candidates(x), *[None] * self.job.with_aten] for x in open_searches}
        # All sizes are validated first, or a kernel that fails at one could already have won at another.
        for size, each in choices.items() if len(choices) > 1 else ():
            if not (at_size := KernelMeasurement(spec, size, device)).recall(each):
                at_size.validate(each)
        times = {size: measurement.measure(spec, size, each, device, strides) for size, each in choices.items()}
        return Tuning(spec, {m: decided[m] or _timed(x, times[x.size], device) for m, x in self.searches.items()})

    def without_timing(self, device: torch.device) -> Outcome:
        """For a job of one range: a pinned kernel, a recorded winner, or the cost model's choice."""
        (search,) = self.searches.values()
        if outcome := search.decide(device):
            return outcome
        kernels = search.candidates()
        records = (KernelMeasurement(search.spec, search.size, device, x).recall(kernels) for x in (None, ()))
        recorded = measurement.winner(next(filter(None, records), {}))
        return search.first_valid(list(dict.fromkeys(filter(None, [recorded, *kernels]))), device)

    def _search(self, size: Problem, pinned_at: Problem, families: tuple[Family, ...] = tuple(Family)) -> Search:
        pin = pins.find(self.job.spec, pinned_at, self.gpu.arch)
        return Search(self.job.spec, size, self.gpu, self.job.is_deterministic, pin, families)

    def _eager_search(self) -> Search:
        """It is the same for every M of a range, pins aside."""
        spec, (problem,) = self.job.spec, self.job.problems
        families = tuple(registry.serving(spec, problem, self.gpu.arch))
        tops = bounds(spec, problem.n, batches=problem.batches)
        # In a weight's gradient it is K that follows the batch size, so K is rounded up too.
        rounded = problem if spec.a_is_k_major else problem._replace(k=1 << (problem.k - 1).bit_length())
        size = rounded._replace(m=tops[bisect_left(tops[:-1], problem.m)])
        return self._search(size, problem if pins.covering(problem) else rounded, families)

    def _ranges_cut_by_pins(self) -> dict[int, Problem]:
        """The size at which each is tuned, by its largest M. A range also ends wherever a pin starts or stops."""
        problems = self.job.problems
        tops = [problem.m for problem in problems]
        edges = {edge for problem in problems for edge in pins.edges(problem) if self.is_open_ended or edge < tops[-1]}
        beyond = [max(edges) + 1] if edges and max(edges) >= tops[-1] else []
        return {m: problems[bisect_left(tops[:-1], m)] for m in sorted({*tops, *edges, *beyond})}


def _timed(search: Search, times: Times, device: torch.device) -> Outcome:
    if not times:
        return Outcome(search.when_untimed(device), used_preferred_kernel=False, has_failed=True)
    has_failed = min((time for kernel, time in times.items() if kernel), default=0) == inf
    return Outcome(measurement.winner(times), not search.pin and inf not in times.values(), has_failed, times)


def _pool(ranked: Sequence[Sequence[Kernel]], problems: Sequence[Problem]) -> list[Kernel]:
    """Gives each problem one of its own candidates, then a second, and so on until the pool is full.

    Decoding runs most often and is hardest to predict, so it starts with more: the first problem has all of its own.
    """
    decoding = [own for own, problem in zip(ranked, problems, strict=True) if problem.m <= _DECODING_M]
    pool = list(dict.fromkeys(chain(ranked[0], *(own[:_CHOICES_PER_RANGE] for own in decoding))))
    for served in range(_CHOICES_PER_RANGE):
        for own in ranked:
            missing = [kernel for kernel in own if kernel not in pool]
            is_full = served and len(pool) >= _POOL_MULTIPLE * settings.candidates()
            if missing and len(own) - len(missing) <= served and not is_full:
                pool.append(missing[0])
    return pool
