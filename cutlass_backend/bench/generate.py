"""The section that times transformers' `generate` by the wall clock, beside the same program under plain Inductor.

Each contender has a process. As many as fit on the GPU make a wave: they compile together, and are then timed in turn.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from math import hypot
from typing import NamedTuple, TypeVar

import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench.generate_process import Contender, Errors, Generator, Lap, Prepared, Profile, Split
from cutlass_backend.bench.processes import Process, close_all, private_caches, shared_cores
from cutlass_backend.bench.recipes import OURS, PROMPT_TOKENS
from cutlass_backend.bench.report import BYTES_PER_WEIGHT, DENSE, Generation, Options, Report
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.kernels.kernel import NAME_PREFIX

T = TypeVar("T")
_ERROR_FACTOR = 2  # how many times eager's error the logits may have
_SPLITS_PER_ROUND = 3  # the host's pace drifts, so it gets more and shorter turns
_OTHER_KERNELS, _NAME_WIDTH = 4, 60  # how many kernels that are not ours are listed, and how much of each name


def wall_clock(options: Options) -> Iterator[Report]:
    """Yields each table as soon as it is known."""
    asked = options.generation
    ours = contenders(asked)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        processes: dict[Contender, Process] = {}
        try:
            # All start now, so that no later wave waits for imports. They take no GPU memory until they are loaded.
            for index, each in enumerate(_with_baselines(ours)):
                variables = private_caches(os.path.join(folder, str(index))) if asked.is_cold else shared_cores()
                processes[each] = Process(partial(Generator, each, os.path.join(folder, "gpu.lock")), variables)
            options.announce(f"starting {len(processes)} processes")
            estimates = {each: process.call(Generator.needed_bytes) for each, process in processes.items()}
            needs = {each: estimate.result() for each, estimate in estimates.items()}
            planned = waves(ours, needs, torch.cuda.mem_get_info()[0])
            run = _Run(processes, needs, options)
            for index, wave in enumerate(planned):
                yield from run.wave(wave)
                later = _with_baselines(each for rest in planned[index + 1 :] for each in rest)
                close_all([processes[each] for each in _with_baselines(wave) if each not in later])
        finally:
            close_all(processes.values())


def contenders(asked: Generation) -> list[Contender]:
    """Ours, in the order in which they run."""
    pairs = [(batch, name) for name, own in asked.weights for batch in ([own] if own else asked.batches)]
    return [
        Contender(model, batch, weights, OURS)
        for batch in dict.fromkeys([*asked.batches, *(batch for batch, _ in pairs)])
        for model in dict.fromkeys(asked.models)
        for weights in BYTES_PER_WEIGHT
        if (batch, weights) in pairs
    ]


def _with_baselines(ours: Iterable[Contender]) -> list[Contender]:
    return list(dict.fromkeys(each for one in ours for each in (one.baseline, one)))


def waves(ours: Sequence[Contender], needs: Mapping[Contender, float], free_bytes: float) -> list[list[Contender]]:
    """Splits them, in order, into runs that fit on the GPU with their baselines. One that cannot fit is tried alone."""
    planned: list[list[Contender]] = []
    for each in ours:
        if planned and sum(needs[x] for x in _with_baselines([*planned[-1], each])) <= free_bytes:
            planned[-1].append(each)
        else:
            planned.append([each])
    return planned


class _Times(NamedTuple):
    token: Time
    first_token: Time
    gpu: Time
    host: Time
    busy: Time

    @staticmethod
    def of(laps: Sequence[Lap], splits: Sequence[Split]) -> "_Times":
        first_token, token = map(Time.of, zip(*laps, strict=True))
        return _Times(token, first_token, *map(Time.of, zip(*splits, strict=True)))


class _Run:
    """A contender that fails costs only its own rows. One whose check fails keeps them, but has no figures."""

    def __init__(
        self, processes: Mapping[Contender, Process], needs: Mapping[Contender, float], options: Options
    ) -> None:
        self._processes, self._needs, self._options = processes, needs, options
        self._prepared: dict[Contender, Prepared] = {}
        self._lost: set[Contender] = set()
        self._unsound: set[Contender] = set()
        self._failures: list[str] = []

    def wave(self, ours: Sequence[Contender]) -> Iterator[Report]:
        new = [each for each in _with_baselines(ours) if each not in self._prepared]
        # A model is dense until it is converted, and borrows the room of those that stay dense.
        converted, dense = ([x for x in new if (x.weights == DENSE) is is_dense] for is_dense in (False, True))
        if self._options.generation.is_cold:
            for each in converted + dense:  # with no wait after a conversion, which may start builds
                self._options.announce(f"loading and compiling {each}")
                self._call([each], Generator.load)
                self._prepared |= self._call([each], Generator.prepare)
        else:
            self._options.announce(f"loading {len(new)} models")
            while converted:
                count = max(1, int(torch.cuda.mem_get_info()[0] / max(self._needs[x.baseline] for x in converted)))
                self._call(converted[:count], Generator.load)
                del converted[:count]
            self._call(dense, Generator.load)
            self._options.announce(f"compiling {'; '.join(map(str, new))}")
            self._prepared |= self._call(new, Generator.prepare)
        for baseline, group in groupby(ours, lambda each: each.baseline):
            yield from self._group(baseline, list(group))

    def _group(self, baseline: Contender, ours: Sequence[Contender]) -> Iterator[Report]:
        self._options.announce(f"timing {baseline.work}")
        splits = self._laps([baseline, *ours], Generator.split, _SPLITS_PER_ROUND)
        times = {x: _Times.of(laps, splits[x]) for x, laps in self._laps([baseline, *ours], Generator.lap).items()}
        yield self._compiled_table(baseline, times)

        uncompiled: dict[Contender, Time] = {}
        if eager := [each for each in ours if each.runs_uncompiled]:
            self._options.announce(f"timing {baseline.work}, with no compile")
            laps = self._laps([baseline, *eager], Generator.uncompiled_lap)
            uncompiled = {each: Time.of(own) for each, own in laps.items()}
            yield self._uncompiled_table(baseline, uncompiled)

        self._options.announce(f"profiling {baseline.work}")
        profiles = self._call(ours, Generator.profile)
        report = self._kernel_table(baseline, profiles)
        for each, profile in profiles.items():
            if baseline in times and not self._unsound & {each, baseline}:
                report.figures += self._figures(each, times, uncompiled, profile)
        yield report

    def _call(self, some: Iterable[Contender], method: Callable[[Generator], T]) -> dict[Contender, T]:
        """Runs the method in all of their processes at once, and gives the results of those in which it worked."""
        started: dict[Contender, Future[T]] = {x: self._processes[x].call(method) for x in some if x not in self._lost}
        for each, future in started.items():
            if error := future.exception():
                self._failures.append(f"{each}: {error}")
                self._lost.add(each)
        return {each: future.result() for each, future in started.items() if each not in self._lost}

    def _laps(
        self, some: Sequence[Contender], method: Callable[[Generator], T], per_round: int = 1
    ) -> dict[Contender, list[T]]:
        laps: dict[Contender, list[T]] = {each: [] for each in some}
        for turn in range(per_round * self._options.rounds):
            for index in timer.rotated(len(some), turn):
                laps[some[index]] += self._call([some[index]], method).values()
        return {each: own for each, own in laps.items() if each not in self._lost}

    def _report(self, title: str, columns: Sequence[str], rows: list[Sequence[str]], *summary: str) -> Report:
        """It takes the failures since the last report."""
        failures, self._failures = self._failures, []
        return Report(title, columns, rows, list(summary) if rows else [], failures=failures)

    def _reject(self, contender: Contender, cause: str) -> None:
        self._failures.append(f"{contender}: {cause}")
        self._unsound.add(contender)

    def _checked(self, contender: Contender, errors: Errors | None) -> str:
        assert errors
        cell = f"{errors.found:.1e} ({errors.eager:.1e})"
        if errors.found <= _ERROR_FACTOR * errors.eager:
            return cell
        self._reject(contender, f"the logits' error is {errors.found:.1e}, where eager's is {errors.eager:.1e}")
        return f"WRONG: {cell}"

    def _compiled_table(self, baseline: Contender, times: Mapping[Contender, _Times]) -> Report:
        columns = ["weights", "backend", "tokens/s", "speed-up", "token us", "GPU us", "host us", "host over plain"]
        columns += ["busy us", "busy over plain", "first token ms", "its speed-up"]
        columns += ["first call s", "kernels built", "error (eager's)"]
        rows: list[Sequence[str]] = []
        peer = times.get(baseline)
        for each, own in times.items():
            cost, errors, _ = self._prepared[each]
            pace = _pace(each, own.token, peer.token if peer else None)
            ratios = map(_ratio, (own.host, own.busy), (peer.host, peer.busy)) if peer and own is not peer else ("", "")
            parts = [f"{own.token:.0f}", f"{own.gpu:.0f}"]
            for us, ratio in zip((own.host, own.busy), ratios, strict=True):
                parts += f"{us:.0f}", ratio
            first = [f"{own.first_token / 1000:.1f}", _speedup(own.first_token, peer.first_token if peer else None)]
            wait = [f"{cost.seconds:.1f}", str(cost.built)]
            rows.append([each.weights, each.backend, *pace, *parts, *first, *wait, self._checked(each, errors)])
        if self._options.generation.is_cold:
            note = f"Each first call had empty caches, and {len(os.sched_getaffinity(0))} cores to itself"
        else:
            note = "First calls shared the machine and the usual caches, so they are not cold waits; --cold times those"
        return self._report(f"generate: {baseline.work}, after {PROMPT_TOKENS} tokens of prompt", columns, rows, note)

    def _uncompiled_table(self, baseline: Contender, times: Mapping[Contender, Time]) -> Report:
        rows: list[Sequence[str]] = []
        for each, us in times.items():
            error = self._checked(each, self._prepared[each].uncompiled_errors)
            rows.append([each.weights, *_pace(each, us, times.get(baseline)), f"{us:.0f}", error])
        columns = ["weights", "tokens/s", "speed-up", "token us", "error (eager's)"]
        return self._report(f"generate with no compile: {baseline.work}", columns, rows)

    def _kernel_table(self, baseline: Contender, profiles: Mapping[Contender, Profile]) -> Report:
        rows: list[Sequence[str]] = []
        summary = []
        for each, (us, launches, in_prefill, uncompiled, _) in profiles.items():
            if launches <= 0:
                self._reject(each, "none of our kernels ran in a compiled step")
                continue
            if each.weights != DENSE and (in_prefill <= 0 or (uncompiled is not None and uncompiled <= 0)):
                self._reject(each, "none of our kernels ran in an eager call")
            others = {name: time for name, time in us.items() if not name.startswith(NAME_PREFIX)}
            total, ours = sum(us.values()), sum(us.values()) - sum(others.values())
            counts = [f"{launches:g}", str(in_prefill), "" if uncompiled is None else str(uncompiled)]
            rows.append([each.weights, f"{total:.0f}", f"{ours:.0f}", f"{ours / total:.0%}", *counts])
            slowest = sorted(others, key=others.__getitem__, reverse=True)[:_OTHER_KERNELS]
            listed = "; ".join(f"{others[name]:.0f} us in {name[:_NAME_WIDTH]}" for name in slowest)
            summary.append(f"{each.weights}, besides our GEMMs: {listed}")
        columns = ["weights", "all kernels us", "ours us", "our share", "our launches", "in prefill", "with no compile"]
        return self._report(f"A decode step in the profiler: {baseline.work}", columns, rows, *summary)

    def _figures(
        self, ours: Contender, times: Mapping[Contender, _Times], uncompiled: Mapping[Contender, Time], profile: Profile
    ) -> Iterator[Figure]:
        kernels = sorted(name.removeprefix(NAME_PREFIX) for name in profile.us if name.startswith(NAME_PREFIX))
        both = ours, ours.baseline

        def figure(what: str, own: Time, peer: Time, baseline: str = "default", kernel: str = "") -> Figure:
            described = {"work": ours.work, "dtype": ", ".join(profile.dtypes), "kernel": kernel}
            return Figure.against({baseline: peer}, own, op=f"{ours.weights}, {what}", **described)

        own, peer = (times[each] for each in both)
        yield figure("token", own.token, peer.token, kernel=", ".join(kernels))
        yield figure("GPU time", own.gpu, peer.gpu)
        yield figure("host time", own.host, peer.host)
        yield figure("host busy time", own.busy, peer.busy)
        yield figure("first token", own.first_token, peer.first_token, "eager")
        if all(each in uncompiled for each in both):
            yield figure("token with no compile", uncompiled[ours], uncompiled[ours.baseline], "eager")
        if self._options.generation.is_cold:
            own_wait, peer_wait = (Time.once(self._prepared[each].first_call.seconds) for each in both)
            yield figure("cold first call", own_wait, peer_wait)


def _pace(contender: Contender, us: float, baseline_us: float | None) -> list[str]:
    return [f"{contender.batch * 1e6 / us:.1f}", _speedup(us, baseline_us)]


def _ratio(time: Time, baseline: Time) -> str:
    """With its standard error."""
    return f"{time / baseline:.3f} +- {time / baseline * hypot(time.noise, baseline.noise):.3f}"


def _speedup(us: float, baseline_us: float | None) -> str:
    return f"{baseline_us / us:.3f}" if baseline_us else ""
