"""The results of `bench` as JSON lines, and what changed between two files. docs/benchmarks.md has the format."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from math import hypot, inf, sqrt
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

from cutlass_backend.errors import FormatError

FORMAT_VERSION = 1
_NOISE_OF_ONE_RUN = 0.05  # assumed, for a compile that is timed once
_MEDIAN_ERROR_PER_IQR = 0.93  # a median's standard error is this times IQR / sqrt(count), for normal noise
_STANDARD_ERRORS = 3


class Time(float):
    """A time in microseconds, with its noise."""

    noise: float  # the standard error, as a share of the time

    @staticmethod
    def of(laps: Sequence[float]) -> Time:
        time, (low, _, high) = Time(median(laps)), quantiles(laps)
        time.noise = _MEDIAN_ERROR_PER_IQR * (high - low) / time / sqrt(len(laps))
        return time

    @staticmethod
    def once(seconds: float) -> Time:
        time = Time(1e6 * seconds)
        time.noise = _NOISE_OF_ONE_RUN
        return time


@dataclass(frozen=True, kw_only=True)
class Figure:
    """Our time for one piece of work, beside that of a baseline timed along with it."""

    section: str = ""
    op: str
    work: str  # M x N x K, or a model's step
    dtype: str
    kernel: str = ""
    us: float
    baseline: str
    baseline_us: float
    noise: float  # of the speed-up
    environment: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def against(baselines: Mapping[str, Time], ours: Time, **described: Any) -> Figure:
        """A figure whose baseline is the fastest of those given."""
        name = min(baselines, key=baselines.__getitem__)
        times: dict[str, Any] = {"us": float(ours), "baseline": name, "baseline_us": float(baselines[name])}
        texts: dict[str, Any] = {key: str(value) for key, value in described.items()}
        return Figure(**texts, **times, noise=hypot(ours.noise, baselines[name].noise))

    @property
    def speedup(self) -> float:
        return self.baseline_us / self.us


def check_appendable(path: Path) -> None:
    """Raises FormatError unless the file is new, empty, or holds results as `append` writes them."""
    if not path.exists():
        return
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    if path.stat().st_size:
        read(path)


def append(path: Path, figures: Iterable[Figure]) -> None:
    lines = "".join(json.dumps({"version": FORMAT_VERSION, **asdict(figure)}) + "\n" for figure in figures)
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(b"\n" * (file.read() not in (b"", b"\n")) + lines.encode())


def read(path: Path) -> list[Figure]:
    """Raises FormatError."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")  # splitlines would also split inside a string
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not in UTF-8; save it again in that encoding"
        raise FormatError(f"{path} cannot be read: {cause}") from None
    figures = []
    for number, line in enumerate(lines, 1):
        try:
            figures += [_figure(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            cause = f"it is not a line of JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
            raise FormatError(f"line {number} of {path} is no result of `bench --json`: {cause}") from None
    if not figures:
        raise FormatError(f"{path} holds no results; `bench --json` writes them")
    return figures


def _figure(stored: object) -> Figure:
    """Checks one stored line. Unknown fields are ignored."""
    if not isinstance(stored, dict) or "version" not in stored:
        raise ValueError("it has no version")
    if stored["version"] != FORMAT_VERSION:
        raise ValueError(f"its version is {stored['version']!r}, and this release reads {FORMAT_VERSION}")
    for each in fields(Figure):
        if each.name not in stored:
            raise ValueError(f"it has no {each.name}")
        value = stored[each.name]
        if each.type == "float":
            is_sound = type(value) in (int, float) and (0 < value < inf or (each.name, value) == ("noise", 0))
        else:
            is_sound = isinstance(value, str if each.type == "str" else dict)
        if not is_sound:
            raise ValueError(f"its {each.name} is {value!r}")
    return Figure(**{each.name: stored[each.name] for each in fields(Figure)})


class Change(NamedTuple):
    old: Figure | None
    new: Figure | None
    findings: Sequence[str]  # empty if nothing changed
    is_regression: bool = False


def changes_between(old: Sequence[Figure], new: Sequence[Figure], tolerance: float) -> Iterator[Change]:
    """One Change for each piece of work. Where a file has it twice in the same dtype, the later line counts.

    Speed-ups are compared rather than times, since a GPU's pace varies far more between runs than within one.
    """
    olds, news = _by_work(old), _by_work(new)
    for work in olds | news:
        before, after = olds[work], news[work]
        pairs = [(before.pop(dtype), after.pop(dtype)) for dtype in list(before) if dtype in after]
        while before and after:
            pairs.append((before.popitem()[1], after.popitem()[1]))
        yield from (_compare(*pair, tolerance) for pair in pairs)
        yield from (Change(figure, None, ["only in OLD"]) for figure in before.values())
        yield from (Change(None, figure, ["only in NEW"]) for figure in after.values())


def environment_changes(old: Sequence[Figure], new: Sequence[Figure]) -> Iterator[str]:
    def values(figures: Sequence[Figure], key: str) -> str:
        return " and ".join(sorted({str(figure.environment.get(key)) for figure in figures}))

    for key in dict.fromkeys(key for figure in [*old, *new] for key in figure.environment if key != "date"):
        if values(old, key) != values(new, key):
            yield f"{key}: {values(old, key)} -> {values(new, key)}"


def _by_work(figures: Sequence[Figure]) -> dict[tuple[str, str, str], dict[str, Figure]]:
    found: dict[tuple[str, str, str], dict[str, Figure]] = defaultdict(dict)
    for figure in figures:
        found[figure.section, figure.op, figure.work][figure.dtype] = figure
    return found


def _compare(old: Figure, new: Figure, tolerance: float) -> Change:
    slowdown, margin = old.speedup / new.speedup, 1 + max(tolerance, _STANDARD_ERRORS * hypot(old.noise, new.noise))
    findings = {
        f"SLOWER by {slowdown - 1:.1%}": slowdown > margin,
        f"faster by {1 / slowdown - 1:.1%}": 1 / slowdown > margin,
        f"DTYPE {old.dtype} -> {new.dtype}": old.dtype != new.dtype,
        f"baseline {old.baseline} -> {new.baseline}": old.baseline != new.baseline,
        f"kernel {_only_in(old.kernel, new.kernel)} -> {_only_in(new.kernel, old.kernel)}": old.kernel != new.kernel,
    }
    is_regression = slowdown > margin or old.dtype != new.dtype
    return Change(old, new, [text for text, holds in findings.items() if holds], is_regression)


def _only_in(kernels: str, others: str) -> str:
    """The names in the first list that the second lacks. A model runs many kernels, and most do not change."""
    shared = set(others.split(", "))
    return ", ".join(name for name in kernels.split(", ") if name not in shared) or "none"
