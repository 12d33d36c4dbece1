"""Decides which kernels may run in this process."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cutlass_backend import cache, driver, families, log, settings
from cutlass_backend.cache.inventory import FAILURES
from cutlass_backend.errors import CutlassBackendError, MismatchError
from cutlass_backend.screening import worker
from cutlass_backend.screening.verdicts import Dossier, Failure, Verdict
from cutlass_backend.spec import Kernel, Problem
from cutlass_backend.standalone import folder
from cutlass_backend.standalone.case import Case

_libraries: dict[tuple[Kernel, Path], Path | None] = {}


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
        families.start_builds(kernel for kernel in kernels if not _find(kernel))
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
            library = _find(kernel) or families.build(kernel)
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
        library = _libraries[key] = families.find(kernel)
    return library


def is_barred(kernel: Kernel, verdict: Verdict) -> bool:
    """Warns if it is."""
    if families.is_denied(kernel):
        log.warn_once(f"{kernel.name} was dropped, as {settings.deny.variable} asks")
        return True
    if verdict.failure:
        log.warn_once(f"{kernel.name} was dropped: {verdict.failure}", topic=kernel)
    return verdict.failure is not None


def warn_dropped(kernel: Kernel, error: CutlassBackendError) -> None:
    """One warning for each cause: a missing compiler fails every kernel alike."""
    log.warn_once(f"{kernel.name} was dropped: {error}", topic=str(error).partition(" (log: ")[0])
