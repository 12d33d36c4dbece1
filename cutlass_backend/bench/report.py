"""What a benchmark is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cutlass_backend.bench.results import Figure
from cutlass_backend.bench.shapes import SUITE
from cutlass_backend.spec import DType, Problem


@dataclass(frozen=True)
class Options:
    problems: Sequence[Problem]
    dtype: DType
    rounds: int
    announce: Callable[[str], None]  # told each step before it starts
    peers: bool = True  # whether to time others' kernels for quantised or sparse weights

    @property
    def is_suite(self) -> bool:
        return tuple(self.problems) == SUITE

    def problems_or(self, usual: Sequence[Problem]) -> Sequence[Problem]:
        """For a section that has sizes of its own, which those of the user replace."""
        return usual if self.is_suite else self.problems


@dataclass
class Report:
    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)  # to be stored and drawn
    failures: list[str] = field(default_factory=list)  # that cost only some rows

    @property
    def speedups(self) -> list[float]:
        return [figure.speedup for figure in self.figures]

    def add(self, row: Sequence[str], figure: Figure) -> None:
        self.rows.append(row)
        self.figures.append(figure)
