"""Reads and writes the file that CUTLASS_BACKEND_PINS names: on each line, some shapes and what runs them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cutlass_backend import log, settings
from cutlass_backend.errors import SettingError, SpecError
from cutlass_backend.kernels import Kernel
from cutlass_backend.kernels.kernel import NAME_PREFIX, kernel_named, kernel_of, name_of
from cutlass_backend.spec import Arch, GemmSpec, Problem
from cutlass_backend.spec.gemm import spellings
from cutlass_backend.spec.shapes import MAX_EXTENT, parse_shape
from cutlass_backend.spec.tags import quoted

FORMAT_VERSION = 1
_ATEN = "aten"
_MAX_BYTES = 2**24
_OPEN_M = re.compile(r"\s*(?:\*|(?P<low>[0-9]+)\s*[-\N{EN DASH}]\s*(?P<high>[0-9]+|\*))")
_LINE = re.compile(rf"(?P<shapes>.*?)[\s,;:=]*(?<!\w)(?P<choice>{_ATEN}(?:_\w+)?|{NAME_PREFIX}\w+)[\s,;]*", re.ASCII)


class Shapes(NamedTuple):
    """A range of problems: `largest`, and the same with any M from `min_m` up."""

    min_m: int
    largest: Problem

    @staticmethod
    def parse(text: str) -> Shapes:
        """A shape whose M may also be `*`, `9-16` or `17-*`. Raises SpecError."""
        if not (span := _OPEN_M.match(text)):
            problem = parse_shape(text)
            return Shapes(problem.m, problem)
        try:
            low, high = (parse_shape((m or "*").replace("*", "1") + text[span.end() :]) for m in span.groups())
        except SpecError as error:
            raise SpecError(f"{quoted(text)} is not a range such as 9-16x4096x4096: {error}") from None
        if span["high"] in (None, "*"):
            high = high._replace(m=MAX_EXTENT)
        if low.m > high.m:
            raise SpecError(f"{quoted(text)} has a range of M that runs backwards")
        return Shapes(low.m, high)

    @property
    def width(self) -> int:
        return self.largest.m - self.min_m

    def covers(self, problem: Problem) -> bool:
        return self.min_m <= problem.m <= self.largest.m and problem[1:] == self.largest[1:]

    def __str__(self) -> str:
        high, _, rest = str(self.largest).partition("x")
        high = "*" if self.largest.m == MAX_EXTENT else high
        return f"{self.min_m}-{high}x{rest}".removeprefix("1-" * (high == "*")) if self.width else str(self.largest)


class Pin(NamedTuple):
    shapes: Shapes
    choice: str  # a kernel's name, ATen's name for one op, or "aten" for every op
    place: str

    @property
    def names_aten(self) -> bool:
        return self.choice.startswith(_ATEN)

    def is_for(self, spec: GemmSpec, arch: Arch) -> bool:
        return self.choice in (_ATEN, *map(aten_name, spellings(spec))) or self.kernel(spec, arch) is not None

    def kernel(self, spec: GemmSpec, arch: Arch) -> Kernel | None:
        try:
            named = next(filter(None, (kernel_of(each, arch, self.choice) for each in spellings(spec))), None)
            return named and replace(named, spec=spec)
        except SpecError as error:
            raise SettingError(f"{self.place}: {error}") from None

    def warn(self, reason: object) -> None:
        log.warn_once(f"the pin at {self.place} is not honoured: {reason}")


def aten_name(spec: GemmSpec) -> str:
    """A kernel's name, with "aten" in front and without arch and tile."""
    return name_of(spec, Arch.SM90, "*").replace("_*", "").replace(f"{NAME_PREFIX}{Arch.SM90}", _ATEN)


def find(spec: GemmSpec, problem: Problem, arch: Arch) -> Pin | None:
    """The pin for this GEMM. Warns if its shape has pins, but only for other ops."""
    of_shape = covering(problem)
    pin = next((pin for pin in of_shape if pin.is_for(spec, arch)), None)
    if of_shape and not pin:
        of_shape[0].warn(f"it names another op or arch than {name_of(spec, arch, '*')}, which also has that shape")
    return pin


def warn_declined(problem: Problem, reason: object) -> None:
    """Warns if a GEMM that none of our kernels can run is pinned to one."""
    for pin in covering(problem)[:1]:
        if not pin.names_aten:
            pin.warn(reason)


def covering(problem: Problem) -> list[Pin]:
    """The pins for a shape: the narrowest range of M first, then those that name an op, then in the file's order."""
    return sorted((x for x in load() if x.shapes.covers(problem)), key=lambda x: (x.shapes.width, x.choice == _ATEN))


def at_any_m(problem: Problem) -> list[Pin]:
    return [pin for pin in load() if pin.shapes.largest[1:] == problem[1:]]


def edges(problem: Problem) -> set[int]:
    """Each M after which a pin for this N and K starts or stops."""
    return {m for shapes, *_ in at_any_m(problem) for m in (shapes.min_m - 1, shapes.largest.m)} - {0, MAX_EXTENT}


def load() -> tuple[Pin, ...]:
    """Every pin in the file. Raises SettingError."""
    if not (path := settings.pins()):
        return ()
    try:
        status = path.stat()
        return _read(path, (status.st_mtime_ns, status.st_size))
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise SettingError(f"{settings.pins.variable}: cannot read {path}: {cause}") from None


def dumps(choices: Iterable[tuple[Shapes, GemmSpec, Kernel | None]]) -> str:
    """The text of a pins file. If several choices have the same shapes and op, the first is kept."""
    lines: dict[tuple[Shapes, GemmSpec], str] = {}
    for shapes, spec, kernel in choices:
        lines.setdefault((shapes, spec), f"{shapes!s:<28} {kernel.name if kernel else aten_name(spec)}\n")
    return "".join([f"version {FORMAT_VERSION}\n", *lines.values()])


@lru_cache(maxsize=1)
def _read(path: Path, _state: object) -> tuple[Pin, ...]:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise SettingError(f"{path} is too large to be a file of pins")
    pins = []
    for number, line in enumerate(text.split("\n"), start=1):
        place, words = f"{path}:{number}", line.partition("#")[0].lower().split()
        try:
            if words[:1] == ["version"]:
                _check_version(" ".join(words[1:]))
            elif words:
                pins.append(_parse(" ".join(words), place))
        except SpecError as error:
            raise SettingError(f"{place}: {error}") from None
    return tuple(pins)


def _check_version(version: str) -> None:
    if version != str(FORMAT_VERSION):
        raise SpecError(f"this release reads pins of version {FORMAT_VERSION}, not {quoted(version)}")


def _parse(line: str, place: str) -> Pin:
    if not (parts := _LINE.fullmatch(line)) or not parts["shapes"]:
        raise SpecError(f"expected a shape and then a kernel's name or {_ATEN}, not {quoted(line)}")
    kernel_named(parts["choice"])  # which refuses an impossible tile
    return Pin(Shapes.parse(parts["shapes"]), parts["choice"], place)
