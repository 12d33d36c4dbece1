"""Decides which kernels may run in this process, and remembers each kernel's validation result."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cutlass_backend import log, settings
from cutlass_backend.errors import CacheError, CutlassBackendError, MismatchError
from cutlass_backend.jit import cache, driver
from cutlass_backend.jit.inventory import FAILURES, VERDICTS
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Problem
from cutlass_backend.standalone import folder, worker
from cutlass_backend.standalone.case import Case

FORMAT_VERSION = 1
_libraries: dict[tuple[Kernel, Path], Path | None] = {}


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


class UncheckedError(CutlassBackendError):
    """A check in this process cannot be made now."""


@dataclass(frozen=True)
class Screen:
    """For one GPU. `check_here` stands in for the worker, and raises MismatchError or UncheckedError."""

    device: int
    gpu: str
    check_here: Callable[[Kernel, Problem], None]

    def verdict(self, kernel: Kernel) -> Verdict:
        """Builds nothing."""
        library = _find(kernel)
        return Dossier(kernel, library, self.gpu).read() if library else Verdict()

    def admitted(self, kernels: Sequence[Kernel], problem: Problem) -> list[Kernel]:
        """Those that have passed at this size, before or now. Each of the others gets one warning."""
        verdicts = {kernel: self.verdict(kernel) for kernel in kernels}
        allowed = [kernel for kernel in kernels if not is_barred(kernel, verdicts[kernel])]
        new = [kernel for kernel in allowed if str(problem) not in verdicts[kernel].passed]
        outcomes = self._try_all(new, problem) if new else {}
        return [kernel for kernel in allowed if outcomes.get(kernel, True)]

    def _try_all(self, kernels: Sequence[Kernel], problem: Problem) -> dict[Kernel, bool]:
        registry.start_builds(kernel for kernel in kernels if not _find(kernel))
        outcomes: dict[Kernel, bool] = {}
        if settings.worker():
            examiner = worker.of(self.device)
            try:
                with examiner.on(kernels[0].spec, problem):
                    examiner.start()
                    for kernel in kernels:
                        outcomes[kernel] = self._try(kernel, problem, examiner.examine)
            except worker.UnavailableError as reason:
                log.warn_once(
                    f"new kernels are being checked in this process, which a faulty one could crash, because {reason}",
                    topic=worker.UnavailableError,
                )
        for kernel in kernels:
            if kernel not in outcomes:
                outcomes[kernel] = self._try(kernel, problem, partial(self._check_here, kernel, problem))
        return outcomes

    def _check_here(self, kernel: Kernel, problem: Problem, _library: Path) -> None:
        self.check_here(kernel, problem)

    def _try(self, kernel: Kernel, problem: Problem, examine: Callable[[Path], None]) -> bool:
        try:
            library = _find(kernel) or registry.build(kernel)
            dossier = Dossier(kernel, library, self.gpu)
            if is_barred(kernel, dossier.read()):  # its library had been pruned, or another rank was quicker
                return False
            examine(library)
        except worker.UnavailableError:
            raise
        except UncheckedError as reason:
            log.warn_once(f"some new kernels run without a check, because {reason}")
            return True
        except (worker.FaultError, MismatchError) as fault:
            failure = Failure(str(problem), str(fault), self._write_repro(kernel, problem))
            dossier.add_failure(failure)
            return not is_barred(kernel, Verdict(failure=failure))
        except CutlassBackendError as error:
            warn_dropped(kernel, error)
            return False
        dossier.add_pass(problem)
        return True

    def _write_repro(self, kernel: Kernel, problem: Problem) -> str | None:
        case = Case(kernel, problem, machine=driver.machine()._replace(gpu=self.gpu))
        with suppress(CutlassBackendError):
            root = settings.repro_dir() or cache.section(FAILURES)
            return str(folder.write(case, folder.claim(root, case)))
        return None


def _find(kernel: Kernel) -> Path | None:
    """A look-up takes milliseconds, and a symbolic M asks hundreds of times."""
    key = kernel, settings.cache_dir()
    if not ((library := _libraries.get(key)) and library.exists()):
        library = _libraries[key] = registry.find(kernel)
    return library


def is_barred(kernel: Kernel, verdict: Verdict) -> bool:
    """Warns if it is."""
    if registry.is_denied(kernel):
        log.warn_once(f"{kernel.name} was dropped, as {settings.deny.variable} asks")
        return True
    if verdict.failure:
        log.warn_once(f"{kernel.name} was dropped: {verdict.failure}", topic=kernel)
    return verdict.failure is not None


def warn_dropped(kernel: Kernel, error: CutlassBackendError) -> None:
    """One warning for each cause: a missing compiler fails every kernel alike."""
    log.warn_once(f"{kernel.name} was dropped: {error}", topic=str(error).partition(" (log: ")[0])
