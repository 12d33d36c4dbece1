"""Validates each kernel before it first runs in this process, and stores the result in the cache.

A kernel is run in the worker process and compared with float64. Its result holds for one library, GPU model and driver.
"""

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
from cutlass_backend.jit import cache, locate
from cutlass_backend.jit.inventory import FAILURES, VALIDATIONS
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Problem
from cutlass_backend.standalone import folder, worker
from cutlass_backend.standalone.manifest import Case

FORMAT_VERSION = 1
_libraries: dict[tuple[Kernel, Path], Path | None] = {}


class Failure(NamedTuple):
    problem: str
    cause: str
    repro: str | None = None

    def __str__(self) -> str:
        return f"at {self.problem}, {self.cause}" + (f". {self.repro} reproduces it" if self.repro else "")


@dataclass(frozen=True)
class ValidationResult:
    """The problem sizes at which a kernel passed. A failure at any size outweighs every pass."""

    passed: frozenset[str] = frozenset()
    failure: Failure | None = None

    def __or__(self, other: ValidationResult) -> ValidationResult:
        return ValidationResult(self.passed | other.passed, self.failure or other.failure)


_unsaved: dict[tuple[Path, str], ValidationResult] = {}  # results that a read-only cache could not store
# Faults that were found in the background, by library, GPU and size. One that comes and goes might pass a second try.
_unreported: dict[tuple[Path, str, Problem], worker.FaultError] = {}


class ResultFile:
    """The file in the cache that holds one kernel's validation result on this GPU and driver."""

    def __init__(self, kernel: Kernel, library: Path, gpu: str) -> None:
        self._header = {
            "version": FORMAT_VERSION,
            "kernel": kernel.name,
            "library": library.parent.name,
            "gpu": gpu,
            "driver": locate.machine().driver,
            "pdl": settings.pdl(),
        }
        self._file = f"{cache.digest(self._header)}.json"
        self._place = settings.cache_dir(), self._file

    def read(self) -> ValidationResult:
        return _parse(cache.read_file(VALIDATIONS, self._file)) | _unsaved.get(self._place, ValidationResult())

    def add_pass(self, problem: Problem) -> None:
        self._add(ValidationResult(frozenset([str(problem)])))

    def add_failure(self, failure: Failure) -> None:
        self._add(ValidationResult(failure=failure))

    def _add(self, new: ValidationResult) -> None:
        def merged(text: bytes | None) -> str:
            result = _parse(text) | new
            failure = result.failure and result.failure._asdict()
            return json.dumps({**self._header, "passed": sorted(result.passed), "failure": failure}, indent=2)

        try:
            cache.update_file(VALIDATIONS, self._file, merged)
        except CacheError as error:
            log.info(f"a validation result is not being saved: {error}")
            _unsaved[self._place] = self.read() | new


def _parse(text: bytes | None) -> ValidationResult:
    """A damaged file gives an empty result, so its kernel is validated again."""
    try:
        stored = json.loads(text or b"")
        if stored["version"] == FORMAT_VERSION:
            return ValidationResult(
                frozenset(map(str, stored["passed"])), Failure(**x) if (x := stored["failure"]) else None
            )
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    return ValidationResult()


class UncheckedError(CutlassBackendError):
    """The kernel cannot be validated in this process right now, as during CUDA graph capture."""


@dataclass(frozen=True)
class Validator:
    """Validates kernels on one GPU.

    When there is no worker, `check_here` runs a kernel in this process, and raises MismatchError or UncheckedError.
    """

    device: int
    gpu: str
    check_here: Callable[[Kernel, Problem], None]

    def result(self, kernel: Kernel) -> ValidationResult:
        """What the cache knows of the kernel. Nothing is built or run."""
        library = _find(kernel)
        return ResultFile(kernel, library, self.gpu).read() if library else ValidationResult()

    def validate(self, kernels: Sequence[Kernel], problem: Problem) -> list[Kernel]:
        """Returns the kernels that pass at this size, running any that are new to it. Warns once of each other."""
        results = {kernel: self.result(kernel) for kernel in kernels}
        allowed = [kernel for kernel in kernels if not is_rejected(kernel, results[kernel])]
        new = [kernel for kernel in allowed if str(problem) not in results[kernel].passed]
        if not new:
            return allowed
        with log.waiting(f"building and validating kernels for the GEMM {problem}"):
            outcomes = self._try_all(new, problem)
        return [kernel for kernel in allowed if outcomes.get(kernel, True)]

    def validate_ahead(self, kernels: Sequence[Kernel], problem: Problem) -> None:
        """Stores the passes of the kernels that are built. A fault is kept for `validate` to store and report."""
        process = worker.of(self.device)
        with process.reserved_for(kernels[0].spec, problem):
            for kernel in kernels:
                library, known = _find(kernel), self.result(kernel)
                if not library or known.failure or str(problem) in known.passed:
                    continue
                if (key := (library, self.gpu, problem)) not in _unreported:
                    try:
                        process.validate(library)
                        ResultFile(kernel, library, self.gpu).add_pass(problem)
                    except worker.FaultError as fault:
                        _unreported[key] = fault

    def _try_all(self, kernels: Sequence[Kernel], problem: Problem) -> dict[Kernel, bool]:
        registry.start_builds(kernel for kernel in kernels if not _find(kernel))
        outcomes: dict[Kernel, bool] = {}
        if settings.worker():
            process = worker.of(self.device)
            try:
                with process.reserved_for(kernels[0].spec, problem):
                    if not all(map(_find, kernels)):
                        process.start()  # while they build
                    for kernel in kernels:
                        outcomes[kernel] = self._try(kernel, problem, process.validate)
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

    def _try(self, kernel: Kernel, problem: Problem, check: Callable[[Path], None]) -> bool:
        try:
            library = _find(kernel) or registry.build(kernel)
            stored = ResultFile(kernel, library, self.gpu)
            known = stored.read()  # its library may have been pruned, or another rank may have just tried it
            if known.failure or str(problem) in known.passed:
                return not is_rejected(kernel, known)
            if earlier := _unreported.pop((library, self.gpu, problem), None):
                raise earlier
            check(library)
        except worker.UnavailableError:
            raise
        except UncheckedError as reason:
            log.warn_once(f"some new kernels run without a check, because {reason}")
            return True
        except (worker.FaultError, MismatchError) as fault:
            failure = Failure(str(problem), str(fault), self._write_repro(kernel, problem))
            stored.add_failure(failure)
            return not is_rejected(kernel, ValidationResult(failure=failure))
        except CutlassBackendError as error:
            warn_dropped(kernel, error)
            return False
        stored.add_pass(problem)
        return True

    def _write_repro(self, kernel: Kernel, problem: Problem) -> str | None:
        case = Case(kernel, problem, machine=locate.machine()._replace(gpu=self.gpu))
        with suppress(CutlassBackendError):
            root = settings.repro_dir() or cache.section(FAILURES)
            return str(folder.write(case, folder.claim(root, case)))
        return None


def _find(kernel: Kernel) -> Path | None:
    """The kernel's cached library. A look-up takes milliseconds, and tuning a symbolic M makes hundreds."""
    key = kernel, settings.cache_dir()
    if not ((library := _libraries.get(key)) and library.exists()):
        library = _libraries[key] = registry.find(kernel)
    return library


def is_rejected(kernel: Kernel, result: ValidationResult) -> bool:
    """True, with a warning, if the kernel has failed validation or the user has denied it."""
    if registry.is_denied(kernel):
        log.warn_once(f"{kernel.name} was dropped, as {settings.deny.variable} asks")
        return True
    if result.failure:
        log.warn_once(f"{kernel.name} was dropped: {result.failure}", topic=kernel)
    return result.failure is not None


def warn_dropped(kernel: Kernel, error: CutlassBackendError) -> None:
    """Warns once per cause rather than per kernel, since a missing compiler fails every kernel alike."""
    log.warn_once(f"{kernel.name} was dropped: {error}", topic=str(error).partition(" (log: ")[0])
