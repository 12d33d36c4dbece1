"""What became of a library on one kind of GPU and one driver, as a JSON file in the cache."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cutlass_backend import cache, driver, log, settings
from cutlass_backend.cache.inventory import VERDICTS
from cutlass_backend.errors import CacheError
from cutlass_backend.spec import Kernel, Problem

FORMAT_VERSION = 1


class Failure(NamedTuple):
    problem: str
    cause: str
    repro: str | None = None

    def __str__(self) -> str:
        return f"at {self.problem}, {self.cause}" + (f". {self.repro} reproduces it" if self.repro else "")


@dataclass(frozen=True)
class Verdict:
    """A failure at any size outweighs every pass."""

    passed: frozenset[str] = frozenset()
    failure: Failure | None = None

    def __or__(self, other: Verdict) -> Verdict:
        return Verdict(self.passed | other.passed, self.failure or other.failure)


_unsaved: dict[tuple[Path, str], Verdict] = {}  # those that a read-only cache would not take


class Dossier:
    def __init__(self, kernel: Kernel, library: Path, gpu: str) -> None:
        self._header = {
            "version": FORMAT_VERSION,
            "kernel": kernel.name,
            "library": library.parent.name,
            "gpu": gpu,
            "driver": driver.machine().driver,
            "pdl": settings.pdl(),
        }
        self._file = f"{cache.digest(self._header)}.json"
        self._place = settings.cache_dir(), self._file

    def read(self) -> Verdict:
        return _parse(cache.read_file(VERDICTS, self._file)) | _unsaved.get(self._place, Verdict())

    def add_pass(self, problem: Problem) -> None:
        self._add(Verdict(frozenset([str(problem)])))

    def add_failure(self, failure: Failure) -> None:
        self._add(Verdict(failure=failure))

    def _add(self, news: Verdict) -> None:
        def merged(text: bytes | None) -> str:
            verdict = _parse(text) | news
            failure = verdict.failure and verdict.failure._asdict()
            return json.dumps({**self._header, "passed": sorted(verdict.passed), "failure": failure}, indent=2)

        try:
            cache.update_file(VERDICTS, self._file, merged)
        except CacheError as error:
            log.info(f"a verdict is not being saved: {error}")
            _unsaved[self._place] = self.read() | news


def _parse(text: bytes | None) -> Verdict:
    """A damaged file says nothing, so its kernel is tried again."""
    try:
        stored = json.loads(text or b"")
        if stored["version"] == FORMAT_VERSION:
            return Verdict(frozenset(map(str, stored["passed"])), Failure(**x) if (x := stored["failure"]) else None)
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    return Verdict()
