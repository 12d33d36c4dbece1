"""What `bench` measured, as JSON lines that `compare` and the plot read. docs/regressions.md has the format."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from math import hypot, inf, sqrt
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from cutlass_backend.errors import FormatError

FORMAT_VERSION = 1
_NOISE_OF_ONE_RUN = 0.05  # assumed, for a compile that is timed once
_MEDIAN_ERROR_PER_IQR = 0.93  # for normal noise, over the root of the count


class Time(float):
    """In microseconds."""

    noise: float  # its standard error, over itself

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
    """Our time for one piece of work, beside that of a baseline from the same race."""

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
    def against(rivals: Mapping[str, Time], ours: Time, **described: Any) -> Figure:
        """The fastest rival is the baseline."""
        name = min(rivals, key=rivals.__getitem__)
        times: dict[str, Any] = {"us": float(ours), "baseline": name, "baseline_us": float(rivals[name])}
        texts: dict[str, Any] = {key: str(value) for key, value in described.items()}
        return Figure(**texts, **times, noise=hypot(ours.noise, rivals[name].noise))

    @property
    def speedup(self) -> float:
        return self.baseline_us / self.us


def check_appendable(path: Path) -> None:
    """Raises FormatError unless it is new, empty, or holds results as `append` writes them."""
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
    """Fields that it does not know are passed over."""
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
