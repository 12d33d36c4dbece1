"""Decides who may run a GEMM, for every way in: a pinned kernel, the top-ranked one, or the entrants of a race."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch

from cutlass_backend import settings
from cutlass_backend.autotune import pins
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime import validation
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem

_UNFUSED_SHARE = 3  # such a product gets one build for this many of the fused kernel's


class Settled(NamedTuple):
    """A choice that took no race."""

    kernel: Kernel | None  # None stands for ATen
    is_first_choice: bool = True


@dataclass(frozen=True)
class Entrants:
    spec: GemmSpec
    size: Problem  # at which kernels are ranked, checked and timed
    gpu: Gpu
    is_deterministic: bool
    pin: pins.Pin | None
    able: tuple[Family, ...] = tuple(Family)  # those that take the call's own size, which may be more ragged

    @staticmethod
    def at(spec: GemmSpec, problem: Problem, gpu: Gpu, is_deterministic: bool) -> Entrants:
        return Entrants(spec, problem, gpu, is_deterministic, pins.find(spec, problem, gpu.arch))

    @property
    def needs_race(self) -> bool:
        """A pin that cannot be honoured leads to one too."""
        return not (self.pin or self.is_deterministic)

    def candidates(self) -> list[Kernel]:
        """In the order that breaks ties. Raises UnsupportedError."""
        ranked = registry.ranked_without_cache if self.is_deterministic else registry.candidates
        return [kernel for kernel in ranked(self.spec, self.size, self.gpu) if kernel.family in self.able]

    def to_build(self) -> list[Kernel]:
        """What is needed if nothing fails."""
        if self.pin:
            return list(filter(None, [self.pin.kernel(self.spec, self.gpu.arch)]))
        return self.candidates()[: 1 if self.is_deterministic else None]

    def settle(self, device: torch.device) -> Settled | None:
        """None if a race must decide. A kernel that it gives has been checked."""
        if self.pin and (pinned := self._pinned(self.pin, device)):
            return pinned
        return self.first_valid(self.candidates(), device) if self.is_deterministic else None

    def first_valid(self, kernels: Sequence[Kernel], device: torch.device) -> Settled:
        """The first that passes its check, with no timing. Later ones are not built."""
        ranked = validation.trusted(kernels, device)
        best = next((kernel for kernel in ranked if validation.admitted([kernel], self.size, device)), None)
        return Settled(best, not self.pin and [best] == ranked[:1])

    def untimed(self, device: torch.device) -> Kernel | None:
        """What runs when timing is not possible. ATen would make a compressed weight dense, and need more memory."""
        return self.first_valid(self.candidates(), device).kernel if self.spec.weights or self.spec.sparse else None

    def went_as_wished(self, settled: Settled | None) -> bool:
        """Whether `settle` passed over neither a pin nor the top-ranked kernel."""
        return settled.is_first_choice if settled else self.needs_race

    def is_forfeit(self, kernel: Kernel | None) -> bool:
        """Whether a choice in which ATen did not race went to it all the same, with no pin that says so."""
        return not (kernel or (self.pin and self.pin.names_aten))

    def _pinned(self, pin: pins.Pin, device: torch.device) -> Settled | None:
        if not (kernel := pin.kernel(self.spec, self.gpu.arch)):
            return Settled(None)
        try:
            registry.serving(self.spec, self.size, self.gpu.arch, kernel.family)
            is_unsuited = not kernel.can_run(self.size, self.gpu)
            if is_unsuited or kernel.family not in self.able:
                raise UnsupportedError("its kernel cannot run this size on this GPU")
            if not validation.admitted([kernel], self.size, device):
                raise UnsupportedError("its kernel is denied, cannot be built, or failed its check")
        except UnsupportedError as reason:
            pin.warn(reason)
            return None
        return Settled(kernel)


def unfused(spec: GemmSpec, problem: Problem, gpu: Gpu) -> list[Kernel]:
    """The few that race for a product whose tail is left to others. Raises UnsupportedError."""
    return registry.candidates(spec, problem, gpu, ceil(settings.candidates() / _UNFUSED_SHARE), family=Family.LEAN)


def trusted(entrants: Sequence[Kernel | None], device: torch.device) -> list[Kernel | None]:
    """Without the kernels that are known to fail here."""
    kernels = validation.trusted(list(filter(None, entrants)), device)
    return [x for x in entrants if x is None or x in kernels]


def admitted(entrants: Sequence[Kernel | None], problem: Problem, device: torch.device) -> list[Kernel | None]:
    """Those that may run in this process. The worker needs room, so this comes before a race's tensors."""
    kernels = validation.admitted(list(filter(None, entrants)), problem, device)
    return [x for x in entrants if x is None or x in kernels]
