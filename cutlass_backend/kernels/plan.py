"""The outcome of tuning: which kernel serves each range of M."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.tags import quoted, reading

FORMAT_VERSION = 1  # plans are stored in Inductor's cached wrappers


class Range(NamedTuple):
    max_m: int  # the last range of a plan also serves everything above it
    kernel: Kernel | None  # None stands for ATen


@dataclass(frozen=True)
class Plan:
    spec: GemmSpec
    ranges: tuple[Range, ...]

    @staticmethod
    def single(kernel: Kernel) -> Plan:
        return Plan(kernel.spec, (Range(1, kernel),))

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(kernel for _, kernel in self.ranges if kernel))

    def __str__(self) -> str:
        bounds = [*(f"M<={max_m}" for max_m, _ in self.ranges[:-1]), "else"]
        names = [kernel.config if kernel else "aten" for _, kernel in self.ranges]
        return ", ".join(f"{bound}: {name}" for bound, name in zip(bounds, names, strict=True))

    def kernel_for(self, m: int) -> Kernel | None:
        return next((each for each in self.ranges if m <= each.max_m), self.ranges[-1]).kernel

    def to_json(self) -> dict[str, Any]:
        ranges = [[max_m, kernel and kernel.to_json()] for max_m, kernel in self.ranges]
        return {"version": FORMAT_VERSION, "spec": self.spec.to_json(), "ranges": ranges}

    @staticmethod
    @reading("plan")
    def from_json(data: dict[str, Any]) -> Plan:
        if data["version"] != FORMAT_VERSION:
            raise SpecError(f"this plan has format {quoted(data['version'])}; upgrade cutlass_backend to run it")
        ranges = [Range(max_m, None if x is None else Kernel.from_json(x)) for max_m, x in data["ranges"]]
        if {type(max_m) for max_m, _ in ranges} != {int}:
            raise SpecError("a plan needs one range or more, each ending at a whole number")
        return Plan(GemmSpec.from_json(data["spec"]), tuple(ranges))

    def dumps(self) -> str:
        return json.dumps(self.to_json())

    @staticmethod
    @reading("plan")
    def loads(text: str) -> Plan:
        return Plan.from_json(json.loads(text))
