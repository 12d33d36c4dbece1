"""The interface that every kernel implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

from cutlass_backend.errors import SpecError
from cutlass_backend.jit.build import Sources
from cutlass_backend.spec import Arch, Call, Epilogue, Family, GemmSpec, Gpu, Problem
from cutlass_backend.spec.functions import FUNCTIONS, Function
from cutlass_backend.spec.tags import quoted

TARGETS = {Arch.SM80: "sm_80", Arch.SM90: "sm_90a", Arch.SM100: "sm_100", Arch.SM120: "sm_120"}
_MAX_FIELD = 1024  # each kernel has lower limits of its own
_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Config(ABC):
    """A subclass is a kernel, and an instance is one choice of its tile sizes and schedule.

    Tile extents are in the MMA's frame: when the operands are swapped, `tile_m` runs along N and `tile_n` along M.
    """

    tile_m: int
    tile_n: int

    FAMILY: ClassVar[Family]
    ARCHS: ClassVar[tuple[Arch, ...]]
    JSON_KEY: ClassVar[str]  # kernels that accept different specs may share one
    # The pieces of the config's name. Each is a format of integer fields or the name of a bool field, and is left out
    # while its fields have their defaults.
    NAME_FORMAT: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and 1 <= value <= _MAX_FIELD):
                raise SpecError(f"{field.name} must be a positive integer, up to {_MAX_FIELD}, not {quoted(value)}")
            if field.type is bool and type(value) is not bool:
                raise SpecError(f"{field.name} must be True or False, not {quoted(value)}")
        if reason := self.why_invalid():
            raise SpecError(f"invalid config {self}: {reason}")

    @abstractmethod
    def why_invalid(self) -> str | None:
        """Why these fields describe no kernel, whatever the spec."""

    @cached_property
    def output_tile(self) -> tuple[int, int]:
        """The tile's extents along M and N. A kernel with no `swap` field always swaps its operands."""
        return (self.tile_n, self.tile_m) if getattr(self, "swap", True) else (self.tile_m, self.tile_n)

    def result_tile(self, spec: GemmSpec) -> tuple[int, int]:
        """How much of the result one tile writes, along M and N."""
        return self.output_tile

    def has_separate_norm(self, spec: GemmSpec) -> bool:
        """Whether the spec's prologue runs as a small kernel of its own, just before the GEMM."""
        return spec.prologue is not None

    # Support

    @classmethod
    def accepts(cls, spec: GemmSpec) -> bool:
        """Whether the kernel is meant for this sort of operands. `check_spec` has the finer rules."""
        return True

    @classmethod
    def spec_fields(cls, spec: GemmSpec) -> dict[str, Any]:
        """The fields whose values follow from the spec. They are left out of names and JSON."""
        return {}

    @classmethod
    @abstractmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        """Raises UnsupportedError if no config of this kernel can run the spec."""

    @classmethod
    def check_problem(cls, spec: GemmSpec, problem: Problem) -> None:
        """Raises UnsupportedError if no config of this kernel can run this size."""
        return

    @abstractmethod
    def why_unsupported(self, spec: GemmSpec) -> str | None:
        """Why this config cannot be built for a spec that passes `check_spec`."""

    def can_run(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        """Whether a config that was chosen for another size or GPU can run a problem that passes `check_problem`."""
        return True

    @property
    def is_batch_invariant(self) -> bool:
        """Whether batch-invariant mode may use it. On sm90, all such configs must sum along K in the same order."""
        return False

    # Search

    @classmethod
    @abstractmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["Config"]:
        """The configs that are worth ranking for this problem."""

    @abstractmethod
    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        """The cost model. It only has to be good enough to pick the few configs that are built and timed."""

    @abstractmethod
    def similarity_penalty(self, spec: GemmSpec, chosen: Any) -> float:
        """A factor on the estimate for resembling `chosen`, of the same kernel, since the model errs alike on both."""

    # Rendering

    @abstractmethod
    def render(self, spec: GemmSpec, arch: Arch, name: str) -> Sources:
        """The source of a library whose `__global__` function has this name."""

    # Names

    def __str__(self) -> str:
        values = vars(self)
        changed = {field.name for field in fields(self) if values[field.name] != field.default}
        shown = (piece for piece in self.NAME_FORMAT if changed & set(_FIELD.findall(piece) or [piece]))
        return "_".join(_spelling(piece).format(**values) for piece in shown)

    @classmethod
    def parse_fields(cls, name: str) -> dict[str, Any] | None:
        """The fields that a config's name gives, or None if the name is not in this kernel's format."""
        patterns = (
            _FIELD.sub(r"(?P<\1>[0-9]{1,4})", piece) if "{" in piece else f"(?P<{piece}>{_spelling(piece)})"
            for piece in cls.NAME_FORMAT
        )
        match = re.fullmatch(next(patterns) + "".join(f"(?:_{pattern})?" for pattern in patterns), name)
        return match and {key: int(x) if x.isdigit() else True for key, x in match.groupdict().items() if x}


def _spelling(piece: str) -> str:
    return piece if "{" in piece else piece.replace("_", "")


def bottleneck(sharpness: int, *times: float) -> float:
    """A soft maximum for the cost models: work overlaps, but never perfectly."""
    return float(sum([time**sharpness for time in times]) ** (1 / sharpness))


def functions_in(epilogue: Epilogue) -> dict[str, Function]:
    """The functions that a rendered kernel must define, in a fixed order."""
    called = {node.function for node in epilogue.nodes() if isinstance(node, Call)}
    return {name: function for name, function in FUNCTIONS.items() if name in called}
