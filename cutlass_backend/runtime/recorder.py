"""Writes a standalone program for each winner as it first runs, when CUTLASS_BACKEND_REPRO_DIR asks for them.

Doing so at run time gives the real strides and values, and covers graphs that come from Inductor's cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch

from cutlass_backend import cache, log, settings
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.runtime.capture import Capture
from cutlass_backend.spec import Kernel, Plan, Problem
from cutlass_backend.standalone import folder
from cutlass_backend.standalone.case import Case

_MAX_NAME = 200  # leaves room for the shape in a file name
_recorded: set[tuple[Path, Kernel | Plan, int, int]] = set()


@contextmanager
def recording(root: Path, plan: Plan, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Iterator[None]:
    """Goes around a launch. Each kernel is recorded once for each N and K."""
    problem = Problem(out.shape[0], out.shape[1], operands[0].shape[1])
    kernel, captured = plan.kernel_for(problem.m), None
    with _warning_on_failure():
        if kernel and min(problem) and _is_new(root, kernel, problem):
            with_values = settings.repro_tensors() and not _is_capturing_a_graph(out)
            capture = Capture(kernel, operands, out, with_values=with_values)
            directory = _claim(root, capture.case)
            capture.write(directory)
            captured = (capture, directory) if with_values else None
        if min(problem) and _is_new(root, plan, problem):
            _write_other_ranges(root, plan, problem)
    yield
    if captured:
        with _warning_on_failure():
            captured[0].add_output(captured[1])


def _write_other_ranges(root: Path, plan: Plan, problem: Problem) -> None:
    """At the M that each was tuned for, since they may never run."""
    for kernel, m in {kernel: max_m for max_m, kernel in plan.ranges}.items():
        if kernel and kernel != plan.kernel_for(problem.m):
            case = Case(kernel, problem._replace(m=m))
            folder.write(case, _claim(root, case))


def _is_new(root: Path, what: Kernel | Plan, problem: Problem) -> bool:
    known = len(_recorded)
    _recorded.add((root, what, problem.n, problem.k))
    return len(_recorded) > known


def _is_capturing_a_graph(out: torch.Tensor) -> bool:
    if is_capturing := out.is_cuda and torch.cuda.is_current_stream_capturing():
        log.warn_once("a kernel first ran during CUDA graph capture, so its repro has seeded operands")
    return is_capturing


def _claim(root: Path, case: Case) -> Path:
    """A new folder. Those of earlier runs and of other ranks stay."""
    name = case.kernel.name
    name = name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{cache.digest(name)[:8]}"
    root.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        directory = root / (f"{name}-{case.problem}" + f"-{attempt}" * (attempt > 1))
        try:
            directory.mkdir()
            break
        except FileExistsError:
            continue
    log.info(f"writing {directory}")
    return directory


@contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except (CutlassBackendError, OSError) as error:
        log.warn_once(f"a repro was not written: {error}", topic=settings.repro_dir.variable)
