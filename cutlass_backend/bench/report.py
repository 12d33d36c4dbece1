"""What a benchmark section is given and what it returns, and the shapes that the sections and the demo use."""

import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from cutlass_backend.bench.results import Figure
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import DType, Layout, Problem
from cutlass_backend.spec.shapes import parse_shape

_LLAMA_3_8B_LINEARS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
SUITE = tuple(Problem(m, n, k) for m in (1, 16, 64, 256, 1024, 4096) for n, k in _LLAMA_3_8B_LINEARS)
LARGEST_LINEARS = SUITE[-len(_LLAMA_3_8B_LINEARS) :]
_LAYERS = {  # N and K of qkv, o, gate and up as one, and down
    "Llama-3-8B": _LLAMA_3_8B_LINEARS,
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "Llama-3.2-1B": ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)),
}
_DECODE_M, _PREFILL_M = (1, 16, 64), (200, 777, 2048, 4096)
MODEL_LINEARS = {
    model: tuple(Problem(m, n, k) for m in _DECODE_M + _PREFILL_M for n, k in layers)
    for model, layers in _LAYERS.items()
}
LINEAR_FORMATS = {"dense": "dense", "int8": "int8", "e4m3": "fp8", "2:4": "sparse", "int4": "int4"}  # and each one's op
GELU_LINEARS = (Problem(8192, 3072, 768), Problem(4096, 4096, 1024))
RESIDUAL_LINEARS = (Problem(4096, 4096, 4096),)
GATED_LINEARS = (Problem(16, 14336, 4096), Problem(4096, 14336, 4096))  # N is that of each weight
QKV_LINEARS, QKV_PARTS = (Problem(16, 6144, 4096),), (4, 1, 1)
NORM_TOKENS = (1, 4)
BATCHED = (  # with the layout of b
    ("q @ k.T", Layout.COLUMN, Problem(512, 512, 64, 96)),
    ("q @ k.T", Layout.COLUMN, Problem(1024, 1024, 128, 32)),
    ("p @ v", Layout.ROW, Problem(1024, 128, 1024, 32)),
    ("1x1 convolution", Layout.ROW, Problem(256, 3136, 64, 32)),
    ("1x1 convolution", Layout.ROW, Problem(128, 784, 512, 64)),
)
BATCHES = 32  # for the bmm section, with a size that the user gives
TF32_PRODUCTS = (Problem(4096, 4096, 4096), Problem(1024, 1024, 128, 32))
INT8_PRODUCTS = (Problem(64, 4096, 4096), Problem(4096, 4096, 4096))
DEMO_TOKENS, DEMO_WIDTH, DEMO_EPS = 16, 2048, 1e-5
DEMO_LINEARS = {
    "qkv": Problem(DEMO_TOKENS, 3 * DEMO_WIDTH, DEMO_WIDTH),
    "out": Problem(DEMO_TOKENS, DEMO_WIDTH, DEMO_WIDTH),
    "up": Problem(DEMO_TOKENS, 4 * DEMO_WIDTH, DEMO_WIDTH),
    "down": Problem(DEMO_TOKENS, DEMO_WIDTH, 4 * DEMO_WIDTH),
}
DENSE = "bf16"
# The formats that a language model is run in, in their order.
BYTES_PER_WEIGHT = {"int4": 0.54, "int8": 1, "fp8": 1, "2:4": 1.13, "w8a8-fp8": 1, "w8a8-int8": 1, DENSE: 2}


class Weights(NamedTuple):
    """A format, and the one batch size to run it at, if not at all that were asked for."""

    name: str
    batch: int | None = None


class Generation(NamedTuple):
    """What the sections on language models run."""

    models: Sequence[str] = ("llama-3-8b", "qwen3-8b")
    weights: Sequence[Weights] = (Weights("int4"), Weights("int8"), Weights(DENSE))
    batches: Sequence[int] = (1, 8)
    is_cold: bool = False  # whether each compile has empty caches, and the machine to itself

    @property
    def first(self) -> tuple[str, str]:
        """The model and the format for a section that runs only one."""
        return self.models[0], self.weights[0].name


@dataclass(frozen=True)
class Options:
    """What the user asked of `bench`."""

    problems: Sequence[Problem]
    dtype: DType
    rounds: int
    announce: Callable[[str], None]  # told each step before it starts
    peers: bool = True  # whether to time others' quantised or sparse kernels, and plain Inductor's first calls
    generation: Generation = field(default_factory=Generation)

    @property
    def is_suite(self) -> bool:
        return tuple(self.problems) == SUITE

    def problems_or(self, usual: Sequence[Problem]) -> Sequence[Problem]:
        """A section's own usual sizes, unless the user gave some."""
        return usual if self.is_suite else self.problems


@dataclass
class Report:
    """A section's table, the lines printed under it, and its figures for `--json` and `--plot`."""

    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # errors that cost some rows, but not the whole section

    @property
    def speedups(self) -> list[float]:
        return [figure.speedup for figure in self.figures]

    def add(self, row: Sequence[str], figure: Figure) -> None:
        self.rows.append(row)
        self.figures.append(figure)

    def add_timed(self, labels: Sequence[object], times: Iterable[float], figure: Figure) -> None:
        """Adds the usual row: some labels, then times in microseconds, then the speed-up."""
        self.add([*map(str, labels), *(f"{us:.1f}" for us in times), f"{figure.speedup:.3f}"], figure)


class Means(NamedTuple):
    by_m: dict[str, float]  # the geometric mean of the speed-ups at an M, or over a range of M
    worst: Figure


def linear_means(figures: Sequence[Figure]) -> dict[str, Means]:
    """Sums up the figures of the section `linears`, for each format.

    A launch takes longer than reading the smallest model's int4 weights, so int4 is also given without that model.
    """
    groups = {label: [x for x in figures if x.op == label] for label in LINEAR_FORMATS}
    *larger, smallest = MODEL_LINEARS
    works = {str(problem) for model in larger for problem in MODEL_LINEARS[model]}
    if (int4 := [x for x in groups["int4"] if x.work in works]) != groups["int4"]:
        groups[f"int4 without {smallest}"] = int4

    def means(own: Sequence[Figure]) -> dict[str, float]:
        speedups, (low, *_, high) = defaultdict(list), _PREFILL_M
        for m, speedup in sorted((parse_shape(x.work).m, x.speedup) for x in own):
            speedups[f"{low} to {high}" if low <= m <= high else str(m)].append(speedup)
        return {m: geometric_mean(values) for m, values in speedups.items()}

    return {label: Means(means(own), min(own, key=lambda x: x.speedup)) for label, own in groups.items() if own}


def library(name: str) -> Any:
    """Imports a package that only some sections need. Raises UnsupportedError."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(f"this part of bench needs `pip install {name}`") from None
