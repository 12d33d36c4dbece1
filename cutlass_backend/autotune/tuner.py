"""The one tuner: it chooses a kernel for each range of a GEMM's M, for compiles, eager calls and `warm` alike.

In each range the first of these decides: a pin, the cost model in deterministic mode, a tuning record, and timing.
A static shape has one range. The ranges of eager calls and of a symbolic M share a pool of kernels.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from math import ceil, inf
from statistics import geometric_mean
from typing import NamedTuple

import torch

from cutlass_backend import settings
from cutlass_backend.autotune import measurement, pins, timer
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.measurement import KernelMeasurement, Times
from cutlass_backend.autotune.pool import Pool, bounds, pool_for, ranges
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import Kernel, Plan, Range, registry
from cutlass_backend.runtime import validation
from cutlass_backend.runtime.device import returning_memory
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem

_UNFUSED_SHARE = 3  # a GEMM without its epilogue gets one candidate for this many of the fused kernel's
# Setting up a size in the validation worker takes longer than checking a kernel, so a pool is validated at only two.
_SMALL_M, _VALIDATED_SMALL_M = 64, 16
_VALIDATED_LARGE_M, _VALIDATED_ELEMENTS = (1024, 512, 256, 128), 2**24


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
    size: Problem  # at which kernels are ranked and timed
    gpu: Gpu
    is_deterministic: bool = False
    pin: pins.Pin | None = None
    families: tuple[Family, ...] = tuple(Family)  # those that take the call's own size, which may be more ragged
    is_batch_invariant: bool = False

    @property
    def needs_timing(self) -> bool:
        """False if a pin or deterministic mode decides. A pin that cannot be honoured still leads to timing."""
        return not (self.pin or self.is_deterministic)

    def candidates(self, size: Problem | None = None) -> list[Kernel]:
        """The best for this size alone, in the cost model's order. Raises UnsupportedError."""
        if self.is_batch_invariant:
            return registry.batch_invariant_candidates(self.spec, size or self.size, self.gpu)
        ranked = registry.ranked_without_cache if self.is_deterministic else registry.candidates
        return [kernel for kernel in ranked(self.spec, size or self.size, self.gpu) if kernel.family in self.families]

    def pinned(self) -> Kernel | None:
        """The kernel that the pin names, or None for ATen. Raises UnsupportedError if it cannot run here."""
        if kernel := self.pin and self.pin.kernel(self.spec, self.gpu.arch):
            registry.serving(self.spec, self.size, self.gpu.arch, kernel.family)
            if kernel.family not in self.families or not kernel.can_run(self.size, self.gpu):
                raise UnsupportedError("its kernel cannot run this size on this GPU")
        return kernel


@dataclass(frozen=True)
class Tuning:
    """The tuner's result."""

    spec: GemmSpec
    outcomes: dict[int, Outcome]  # by the largest M of each range

    @cached_property
    def plan(self) -> Plan:
        runs = groupby((Range(m, x.kernel) for m, x in self.outcomes.items()), lambda each: each.kernel)
        return Plan(self.spec, tuple(list(run)[-1] for _, run in runs))

    @property
    def used_preferred_kernels(self) -> bool:
        return all(x.used_preferred_kernel for x in self.outcomes.values())

    @property
    def mean_us(self) -> float:
        """The winners' geometric mean over the ranges."""
        return self._mean(lambda outcome: outcome.times.get(outcome.kernel, inf))

    @property
    def aten_mean_us(self) -> float:
        return self._mean(lambda outcome: outcome.times.get(None, inf))

    def lean_only(self) -> Tuning:
        """With the fastest lean kernel in each range in which one was timed."""

        def lean(outcome: Outcome) -> Outcome:
            times: Times = {x: us for x, us in outcome.times.items() if x and x.family is Family.LEAN}
            return outcome._replace(kernel=measurement.winner(times) or outcome.kernel)

        return Tuning(self.spec, {m: lean(outcome) for m, outcome in self.outcomes.items()})

    def _mean(self, pick: Callable[[Outcome], float]) -> float:
        """Leaves out ranges in which nothing finished, as when their operands did not fit."""
        timed = [x for x in self.outcomes.values() if min(x.times.values(), default=inf) < inf]
        return geometric_mean(list(map(pick, timed)) or [inf])


@dataclass
class Tuner:
    """What takes no device needs no GPU. All of it raises UnsupportedError if no kernel serves the job."""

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
        return self.job.way is not Way.STATIC and last.m >= ranges(self.job.spec, last)[-1].m

    @cached_property
    def pool(self) -> Pool | None:
        """The kernels that its ranges share. It is the same whichever of a GEMM's ranges the job has."""
        return pool_for(self._pooled, self.gpu, self._first.candidates) if self._pooled else None

    @cached_property
    def to_build(self) -> list[Kernel]:
        """The kernels that tuning needs if nothing fails, and those that eager calls then need."""
        return list(dict.fromkeys(kernel for _, kernel in self._needed))

    @cached_property
    def eager_kernels(self) -> dict[Problem, Kernel]:
        """For an eager call that no pin decides, the cost model's choice in each of its GEMM's ranges."""
        if self.job.way is not Way.EAGER or self._first.pin or not self.pool:
            return {}
        return {size: kernel for size in self._pooled if (kernel := self.pool.best(size))}

    def start_builds(self) -> None:
        if self.job.way is Way.SYMBOLIC and self._first.needs_timing:  # while the other ranges are ranked
            registry.start_builds(self._first.candidates()[:1])
        registry.start_builds(self.to_build)

    def prepare(self, device: torch.device, *, is_timed: bool = True) -> None:
        """Builds and validates in the background what `tune` will need, or else what `without_timing` will."""
        if is_timed:
            self.start_builds()
        else:
            registry.start_builds(self.eager_kernels.values())
        for size, kernels in self._by_size(self._needed if is_timed else self.eager_kernels.items()).items():
            validation.validate_ahead(kernels, size, device, timer.alone)

    def validate_pool(self, device: torch.device) -> None:
        """For an eager call, builds and validates the kernels of all its GEMM's ranges, so that no later M waits."""
        self._validate(self.eager_kernels.items(), device)

    def candidates(self, search: Search) -> list[Kernel]:
        """The kernels that are timed in one range, the cost model's choice first."""
        if self.job.way is Way.UNFUSED:
            count = ceil(settings.candidates() / _UNFUSED_SHARE)
            return registry.candidates(search.spec, search.size, self.gpu, count, family=Family.LEAN)
        return (self.pool and self.pool.choices(search.size)) or search.candidates()

    def tune(self, device: torch.device) -> Tuning:
        """Validates and times whatever has no record yet."""
        spec, strides = self.job.spec, self.job.strides if self.job.way is Way.STATIC else None
        with_aten = self.job.with_aten and not self.job.is_batch_invariant
        decided = {m: self.decide(search, device) for m, search in self.searches.items()}
        open_searches = [search for m, search in self.searches.items() if not decided[m]]
        choices = {x.size: [*self.candidates(x), *[None] * with_aten] for x in open_searches}
        at = {size: KernelMeasurement(spec, size, device, strides, self._validated_at(size)) for size in choices}
        # All are validated first, or a kernel that fails in one range could already have won in another.
        new: list[tuple[Problem, Kernel]] = []
        if self.pool:
            new = [(size, x) for size, each in choices.items() if not at[size].recall(each) for x in each if x]
            if new:
                validation.load_checker(device)
            self._validate([*new, *self.eager_kernels.items()], device)
        with returning_memory(device) if new else nullcontext():  # once for all the ranges
            times = {size: at[size].run_or_warn(each) for size, each in choices.items()}
        return Tuning(spec, {m: decided[m] or self._timed(x, times[x.size], device) for m, x in self.searches.items()})

    def without_timing(self, device: torch.device) -> Outcome:
        """For an eager call: a pinned kernel, a recorded winner, or the cost model's choice."""
        search = self._first
        if outcome := self.decide(search, device):
            return outcome
        recorded = KernelMeasurement(search.spec, search.size, device).recall(self.candidates(search))
        return self._first_valid(search, device, measurement.winner(recorded or {}))

    def decide(self, search: Search, device: torch.device) -> Outcome | None:
        """The validated choice of a pin or of deterministic mode, or None if neither applies."""
        if search.pin:
            try:
                if (kernel := search.pinned()) and not self._passes(kernel, search, device):
                    raise UnsupportedError("its kernel is denied, cannot be built, or failed validation")
                return Outcome(kernel)
            except UnsupportedError as reason:
                search.pin.warn(reason)
        return self._first_valid(search, device) if search.is_deterministic else None

    def when_untimed(self, search: Search, device: torch.device) -> Kernel | None:
        """What runs if timing is not possible. ATen would make a compressed weight dense, and need more memory."""
        needs_ours = search.spec.is_compressed or search.is_batch_invariant
        return self._first_valid(search, device).kernel if needs_ours else None

    @property
    def _first(self) -> Search:
        return next(iter(self.searches.values()))

    @cached_property
    def _pooled(self) -> list[Problem]:
        """The upper ends of the ranges that share a pool."""
        job, size = self.job, self._first.size
        if job.way is Way.SYMBOLIC and not set(job.problems) <= set(ranges(job.spec, size)):
            return list(job.problems)  # as when N or K follows M, or one token has a range
        # In a weight's gradient it is K that follows the batch size, and M never changes.
        is_pooled = job.way is Way.SYMBOLIC or (job.way is Way.EAGER and job.spec.a_is_k_major)
        return ranges(job.spec, size) if is_pooled else []

    @cached_property
    def _needed(self) -> list[tuple[Problem, Kernel]]:
        """Each kernel to build, with each range that it is for."""
        own = [(search.size, kernel) for search in self.searches.values() for kernel in self._wanted(search)]
        return [*own, *self.eager_kernels.items()]

    def _wanted(self, search: Search) -> list[Kernel]:
        if search.pin:
            return list(filter(None, [search.pin.kernel(search.spec, self.gpu.arch)]))
        return self.candidates(search)[: 1 if search.is_deterministic else None]

    def _validated_at(self, size: Problem) -> Problem:
        """The size at which the kernels of a range are validated."""
        if {x[1:] for x in self._pooled} != {size[1:]}:
            return size
        if self.job.spec.prologue and size.m < _VALIDATED_SMALL_M:  # more tokens may not fit in shared memory
            return size
        width = size.n * (size.batches if self.job.spec.batched else 1)
        large = next((m for m in _VALIDATED_LARGE_M if m * width <= _VALIDATED_ELEMENTS), _VALIDATED_LARGE_M[-1])
        return size._replace(m=_VALIDATED_SMALL_M if size.m <= _SMALL_M else large)

    def _by_size(self, wanted: Iterable[tuple[Problem, Kernel]]) -> dict[Problem, list[Kernel]]:
        """Groups the kernels of some ranges by the size at which they are validated."""
        by_size = defaultdict[Problem, dict[Kernel, None]](dict)
        for size, kernel in wanted:
            by_size[self._validated_at(size)][kernel] = None
        return {size: list(kernels) for size, kernels in by_size.items()}

    def _validate(self, wanted: Iterable[tuple[Problem, Kernel]], device: torch.device) -> None:
        by_size = self._by_size(wanted)
        registry.start_builds(chain.from_iterable(by_size.values()))
        for size, kernels in by_size.items():
            validation.validated(validation.not_rejected(kernels, device), size, device)

    def _passes(self, kernel: Kernel, search: Search, device: torch.device) -> bool:
        return bool(validation.validated([kernel], self._validated_at(search.size), device))

    def _first_valid(self, search: Search, device: torch.device, recorded: Kernel | None = None) -> Outcome:
        """The recorded winner, or the cost model's first choice that passes validation. Later ones are not built."""
        preferred = [recorded, self.pool.best(search.size) if self.pool else None]
        ranked = validation.not_rejected(list(dict.fromkeys(filter(None, [*preferred, *search.candidates()]))), device)
        best = next((kernel for kernel in ranked if self._passes(kernel, search, device)), None)
        return Outcome(best, not search.pin and [best] == ranked[:1], has_failed=best is None)

    def _timed(self, search: Search, times: Times, device: torch.device) -> Outcome:
        if not times:
            return Outcome(self.when_untimed(search, device), used_preferred_kernel=False, has_failed=True)
        has_failed = min((time for kernel, time in times.items() if kernel), default=0) == inf
        return Outcome(measurement.winner(times), not search.pin and inf not in times.values(), has_failed, times)

    def _search(self, size: Problem, pinned_at: Problem, families: tuple[Family, ...] = tuple(Family)) -> Search:
        pin = pins.find(self.job.spec, pinned_at, self.gpu.arch)
        job = self.job
        if pin and job.is_batch_invariant:
            pin.warn("batch-invariant mode chooses its own kernels")
            pin = None
        return Search(job.spec, size, self.gpu, job.is_deterministic, pin, families, job.is_batch_invariant)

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
