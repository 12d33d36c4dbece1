"""Turns launches on real tensors into standalone programs, as `repro` and CUTLASS_BACKEND_REPRO_DIR ask.

Doing so at run time gives the real strides and values, and covers graphs that come from Inductor's cache.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import torch

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError, UnsupportedError
from cutlass_backend.jit import locate
from cutlass_backend.kernels import Kernel, Plan
from cutlass_backend.runtime.launcher import batch_stride
from cutlass_backend.runtime.operands import problem_between
from cutlass_backend.spec import Problem
from cutlass_backend.spec.tensors import TensorSpec, output_of, tensors_of
from cutlass_backend.standalone import folder
from cutlass_backend.standalone.manifest import Case, Tensor

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ALLOCATION_ALIGNMENT = 256
_PIECE_BYTES = 2**26
_recorded: set[tuple[Path, Kernel | Plan, int, int]] = set()


class Capture:
    """One launch's tensors. Write it before the launch, so that a kernel which kills the process leaves a repro."""

    def __init__(
        self, kernel: Kernel, operands: Sequence[torch.Tensor], out: torch.Tensor, *, with_values: bool, seed: int = 0
    ) -> None:
        problem = problem_between(operands[0], out, operands[1])
        roles = [*tensors_of(kernel.spec, problem, operands[0].shape[-2]), output_of(kernel.spec, problem)]
        tensors = [_describe(role, x, with_values) for role, x in zip(roles, [*operands, out], strict=True)]
        machine = locate.machine()._replace(gpu=torch.cuda.get_device_name(out.device))
        self.case = Case(kernel, problem, seed, tensors, machine, str(torch.__version__))

    def write(self, directory: Path, *, force: bool = False) -> Path:
        return folder.write(self.case, directory, force=force)

    def add_output(self, directory: Path) -> None:
        folder.add_output(self.case, directory)


def _describe(role: TensorSpec, x: torch.Tensor, with_values: bool) -> Tensor:
    """A tensor's entry in the manifest, with the strides that `Launcher` passes."""
    down, across = (step * varies for step, varies in zip((0, 0, *x.stride())[-2:], role.varies, strict=True))
    role = role._replace(shape=(len(x), role.shape[1])) if role.has_any_rows else role
    between = batch_stride(x) if role.batches else 0
    matrices = x.detach().as_strided((len(x) if between else 1, *role.shape), (between, down, across))
    write = partial(_write_values, matrices.mT if down < across else matrices) if with_values else None
    return Tensor(role, (down, across), x.data_ptr() % _ALLOCATION_ALIGNMENT, write, between)


def _write_values(matrices: torch.Tensor, file: BinaryIO) -> None:
    """Copies to the file in pieces, since the GPU may be nearly full."""
    count = max(1, _PIECE_BYTES // (matrices.shape[2] * matrices.element_size()))
    for piece in chain.from_iterable(matrix.split(count) for matrix in matrices.view(_BITS[matrices.element_size()])):
        values = bytearray(piece.numel() * piece.element_size())
        torch.frombuffer(values, dtype=piece.dtype).view(piece.shape).copy_(piece)
        file.write(values)


class Recorder:
    """A launcher of one of a plan's kernels, which it records once for each N and K."""

    def __init__(self, launch: Callable[..., None], kernel: Kernel, plan: Plan, root: Path) -> None:
        self._launch, self._kernel, self._plan, self._root = launch, kernel, plan, root

    def __call__(self, *operands: torch.Tensor, out: torch.Tensor) -> None:
        problem = problem_between(operands[0], out, operands[1])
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
        """Writes the plan's other kernels at the M that each was tuned for, since they may never run."""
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
