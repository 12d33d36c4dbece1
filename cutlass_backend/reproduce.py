"""`repro`, the public way to a standalone program. It imports torch only when it is given tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cutlass_backend.errors import FolderError, SpecError, UnsupportedError, require_type
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.kernels.kernel import kernel_named
from cutlass_backend.spec import Problem
from cutlass_backend.spec.shapes import as_problem
from cutlass_backend.spec.tags import as_path, quoted, word
from cutlass_backend.standalone import folder, manifest
from cutlass_backend.standalone.manifest import Case

if TYPE_CHECKING:
    import torch

MAX_SEED = 2**32 - 1


def repro(
    kernel: Kernel | str,
    out: str | os.PathLike[str],
    *,
    shape: Sequence[int] | str | None = None,
    operands: Sequence[torch.Tensor] | None = None,
    seed: int = 0,
    force: bool = False,
) -> Path:
    """Writes a folder with a C++ program that runs, checks and times a kernel. Returns the program's path.

    The program makes its operands from `seed`, at `shape`, which is (M, N, K) and then any batches or groups. A name
    that was tuned on this machine needs no shape. Or it loads `operands`, which are as for `run`; the kernel then
    runs once, here, so that the program can compare its output. A folder that is not empty needs `force`.
    """
    if type(seed) is not int or not 0 <= seed <= MAX_SEED:
        raise SpecError(f"the seed must be a whole number from 0 to {MAX_SEED}, not {quoted(seed)}")
    directory = as_path(out)
    if not os.fspath(out):
        raise FolderError("the folder's name is empty")
    if operands is None:
        kernel, problem = _identify(kernel, None if shape is None else as_problem(shape))
        return folder.write(Case(kernel, problem, seed=seed), directory, force=force)
    if shape is not None:
        raise SpecError("give a shape or operands, not both")

    from cutlass_backend.runtime import single
    from cutlass_backend.runtime.launcher import Launcher
    from cutlass_backend.runtime.operands import problem_between
    from cutlass_backend.runtime.recorder import Capture

    if isinstance(kernel, str):
        ranks = [getattr(x, "ndim", 0) for x in operands[:2]]
        kernel, _ = _look_up(
            word(kernel), single.problem_of(operands, batched=ranks[:1] == [3], grouped=ranks == [2, 3])
        )
    operands, result = single.prepare(kernel, operands)
    registry.serving(kernel.spec, problem_between(operands[0], result, operands[1]), kernel.arch, kernel.family)
    capture = Capture(kernel, operands, result, with_values=True, seed=seed)
    program = capture.write(directory, force=force)
    try:
        Launcher(kernel, result.get_device())(*operands, out=result)
    except UnsupportedError:
        if not force:
            folder.empty(directory)
        raise
    capture.add_output(directory)
    return program


def _identify(kernel: Kernel | str, problem: Problem | None) -> tuple[Kernel, Problem]:
    """Resolves a name, and checks that there is a problem size and that the kernel supports it."""
    if isinstance(kernel, str):
        kernel, problem = _look_up(word(kernel), problem)
    require_type("kernel", kernel, Kernel)
    if problem is None:
        raise SpecError(f"{kernel.name} needs a shape, since one kernel serves every size")
    if problem.batches > 1 and not (kernel.spec.batched or kernel.spec.has_offsets):
        raise SpecError(f"{kernel.name} is not batched, so its shape is MxNxK, not {problem}")
    registry.serving(kernel.spec, problem, kernel.arch, kernel.family)
    return kernel, problem


def _look_up(name: str, problem: Problem | None) -> tuple[Kernel, Problem | None]:
    """Parses a kernel's name or finds it in the tuning records, which also supply the size if none was given."""
    times = manifest.recorded_times(name)
    if times and problem is None:
        problem = times[0].problem
    if kernel := kernel_named(name):
        return kernel, problem
    plan = next((time.plan for time in times if time.plan), None)
    if plan is None or problem is None:
        raise SpecError(
            f"{quoted(name)} neither spells out a kernel nor is in this cache's tuning records. "
            "Copy the whole name; one with a digest works only where it was tuned."
        )
    if kernel := plan.kernel_for(problem.m):
        return kernel, problem
    raise SpecError(f"{name} leaves M = {problem.m} to ATen ({plan})")
