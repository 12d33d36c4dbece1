"""Times the choices for one GEMM at one size, once for all the threads and ranks that share a cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Generic, TypeVar

import torch

from cutlass_backend import log
from cutlass_backend.autotune import timer
from cutlass_backend.autotune.records import Record
from cutlass_backend.errors import TuningError
from cutlass_backend.kernels import Kernel, Plan
from cutlass_backend.runtime import fallback, validation
from cutlass_backend.runtime.operands import RandomOperands, Strides, empty_output, with_strides
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.tensors import weight_places

Choice = TypeVar("Choice")
Times = dict[Kernel | None, float]  # microseconds; None stands for ATen, and inf for a failure


class Measurement(ABC, Generic[Choice]):
    """Subclasses say what a choice is, and how it is run. Choices are listed in the order that breaks ties."""

    problem: Problem
    device: torch.device
    validated_at: Problem | None = None  # if that is not `problem`

    @abstractmethod
    def record(self, choices: Sequence[Choice]) -> Record:
        """Where the times of exactly these choices are kept."""

    @abstractmethod
    def time(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """Microseconds for each. One that cannot run may be left out."""

    def kernel_of(self, choice: Choice) -> Kernel | None:
        """The kernel that must be validated before this choice may run."""
        return None

    def plans(self, choices: Iterable[Choice]) -> dict[str, Plan]:
        """What the names of our own choices stand for, so that `repro` can find them."""
        return {kernel.name: Plan.single(kernel) for kernel in map(self.kernel_of, choices) if kernel}

    def prepare(self, choices: Sequence[Choice]) -> None:
        """Runs before the lock is taken and any tensor is allocated."""

    def recall(self, choices: Sequence[Choice]) -> dict[Choice, float] | None:
        """The recorded times, without the kernels that are known to fail here."""
        choices = self._keeping(validation.not_rejected, choices)
        times = self.record(choices).load()
        return dict(zip(choices, times, strict=True)) if times else None

    def remember(self, times: dict[Choice, float]) -> None:
        """Records them without the kernels that failed, which get another chance since the cause may pass."""
        kept = {choice: time for choice, time in times.items() if time < inf or not self.kernel_of(choice)}
        if (plans := self.plans(kept)) or not self.plans(times):
            self.record(list(kept)).save(list(kept.values()), plans)

    def validate(self, choices: Sequence[Choice]) -> list[Choice]:
        """The choices that may run. The worker needs GPU memory, so this comes before any of our own is allocated."""
        choices = self._keeping(validation.not_rejected, choices)
        size = self.validated_at or self.problem
        return self._keeping(lambda kernels, device: validation.validated(kernels, size, device), choices)

    def run(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """Recalls their times, or measures and records them. Raises TuningError if that is not possible now."""
        if times := self.recall(choices):
            return times
        validation.load_checker(self.device)
        valid = self.validate(choices)
        self.prepare(valid)
        choices = self._keeping(validation.not_rejected, choices)
        with self.record(choices).locked(), log.waiting(f"autotuning the GEMM {self.problem}"):
            # Another rank may have timed them meanwhile, and may have failed to build the same kernels.
            if times := self.recall(choices) or self.recall(valid):
                return dict.fromkeys(choices, inf) | times
            times = dict.fromkeys(choices, inf) | (self.time(valid) if valid else {})
            self.remember(times)
            return times

    def run_or_warn(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """As `run`, but the result is empty, with a warning, if timing is not possible now."""
        try:
            return self.run(choices)
        except TuningError as reason:
            log.warn_once(
                f"some GEMMs are not tuned, because {reason}. "
                "The cost model chooses a kernel for those with a quantised or 2:4 weight, and ATen runs the others"
            )
            return {}

    def _keeping(
        self, keep: Callable[[list[Kernel], torch.device], list[Kernel]], choices: Sequence[Choice]
    ) -> list[Choice]:
        kernels = list(filter(None, map(self.kernel_of, choices)))
        kept = keep(kernels, self.device) if kernels else []
        return [choice for choice in choices if self.kernel_of(choice) in (None, *kept)]


@dataclass
class KernelMeasurement(Measurement[Kernel | None]):
    """Our kernels, and None for ATen, on random operands. Only a static shape has `strides`."""

    spec: GemmSpec
    problem: Problem
    device: torch.device
    strides: Strides | None = None
    validated_at: Problem | None = None

    def record(self, choices: Sequence[Kernel | None]) -> Record:
        operands = "" if self.strides is None else f"static, with strides {self.strides}" if self.strides else "static"
        return Record(self.problem, [kernel.name if kernel else "aten" for kernel in choices], self.device, operands)

    def kernel_of(self, choice: Kernel | None) -> Kernel | None:
        return choice

    def time(self, choices: Sequence[Kernel | None]) -> Times:
        return time_kernels(self.spec, self.problem, choices, self.device, *self.strides or ())

    def recall(self, choices: Sequence[Kernel | None]) -> Times | None:
        """A record that includes ATen also answers for the same kernels without it."""
        if (times := super().recall(choices)) or None in choices:
            return times
        return {kernel: time for kernel, time in (super().recall([*choices, None]) or {}).items() if kernel} or None


def measure(
    spec: GemmSpec,
    problem: Problem,
    choices: Sequence[Kernel | None],
    device: torch.device,
    strides: Strides | None = None,
) -> Times:
    """The times of kernels and perhaps ATen. It is empty, with a warning, if timing is not possible now."""
    return KernelMeasurement(spec, problem, device, strides).run_or_warn(choices)


def winner(times: Times) -> Kernel | None:
    """ATen, if nothing finished."""
    return timer.fastest(times) if min(times.values(), default=inf) < inf else None


@torch.no_grad()
def time_kernels(
    spec: GemmSpec, problem: Problem, choices: Sequence[Kernel | None], device: torch.device, *strides: Sequence[int]
) -> Times:
    operands, out = RandomOperands(spec, device)(problem), empty_output(spec, problem, device)
    operands[: len(strides)] = map(with_strides, operands, strides)
    places = weight_places(spec)
    checker = validation.Checker(spec, operands, out)

    def on_a_copy_of_the_weight(run: Callable[..., None]) -> timer.Call:
        return lambda *copy: run(*(dict(enumerate(operands)) | dict(zip(places, copy, strict=True))).values(), out=out)

    runs = {kernel: checker.launcher_if_right(kernel) if kernel else partial(fallback.run, spec) for kernel in choices}
    calls = {kernel: on_a_copy_of_the_weight(run) for kernel, run in runs.items() if run}
    return timer.rank(calls, timer.weight_copies([operands[place] for place in places], problem.m))
