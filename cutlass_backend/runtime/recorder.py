"""Writes a standalone program for each winner as it first runs, when CUTLASS_BACKEND_REPRO_DIR asks for them.

Doing so at run time gives the real strides and values, and covers graphs that come from Inductor's cache.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError, UnsupportedError
from cutlass_backend.runtime.capture import Capture
from cutlass_backend.runtime.operands import problem_between
from cutlass_backend.spec import Kernel, Plan, Problem
from cutlass_backend.standalone import folder
from cutlass_backend.standalone.case import Case

_recorded: set[tuple[Path, Kernel | Plan, int, int]] = set()


class Recorder:
    """A launcher of one of a plan's kernels, which it records once for each N and K."""

    def __init__(self, launch: Callable[..., None], kernel: Kernel, plan: Plan, root: Path) -> None:
        self._launch, self._kernel, self._plan, self._root = launch, kernel, plan, root

    def __call__(self, *operands: torch.Tensor, out: torch.Tensor) -> None:
        problem = problem_between(operands[0], out)
        if not min(problem) or self._key(self._kernel, problem) in _recorded:
            return self._launch(*operands, out=out)

        capture = directory = None
        with_values = settings.repro_tensors() and not _is_capturing_a_graph(out)
        with _warning_on_failure():
            capture = Capture(self._kernel, operands, out, with_values=with_values)
            directory = capture.write(folder.claim(self._root, capture.case)).parent
        try:
            self._launch(*operands, out=out)
        except UnsupportedError:  # ATen takes this call, so a later one is recorded instead
            if directory:
                shutil.rmtree(directory, ignore_errors=True)
            raise
        _recorded.add(self._key(self._kernel, problem))
        with _warning_on_failure():
            if capture and directory and with_values:
                capture.add_output(directory)
            self._write_other_ranges(problem)
        return None

    def _write_other_ranges(self, problem: Problem) -> None:
        """At the M that each was tuned for, since they may never run."""
        if self._key(self._plan, problem) in _recorded:
            return
        _recorded.add(self._key(self._plan, problem))
        for kernel, m in {kernel: max_m for max_m, kernel in self._plan.ranges}.items():
            if kernel and kernel != self._kernel:
                case = Case(kernel, problem._replace(m=m))
                folder.write(case, folder.claim(self._root, case))

    def _key(self, what: Kernel | Plan, problem: Problem) -> tuple[Path, Kernel | Plan, int, int]:
        return self._root, what, problem.n, problem.k


def _is_capturing_a_graph(out: torch.Tensor) -> bool:
    if is_capturing := out.is_cuda and torch.cuda.is_current_stream_capturing():
        log.warn_once("a kernel first ran during CUDA graph capture, so its repro has seeded operands")
    return is_capturing


@contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except (CutlassBackendError, OSError) as error:
        log.warn_once(f"a repro was not written: {error}", topic=settings.repro_dir.variable)
