"""Turns a launch on real tensors into a standalone program."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import torch

from cutlass_backend import driver
from cutlass_backend.runtime.launcher import batch_stride
from cutlass_backend.runtime.operands import problem_between
from cutlass_backend.spec import Kernel
from cutlass_backend.spec.operands import Operand, operands_of, output_of
from cutlass_backend.standalone import folder
from cutlass_backend.standalone.case import Case, Tensor

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ALLOCATION_ALIGNMENT = 256
_PIECE_BYTES = 2**26


class Capture:
    """Write it before the launch, so that a kernel which kills the process leaves its repro behind."""

    def __init__(
        self, kernel: Kernel, operands: Sequence[torch.Tensor], out: torch.Tensor, *, with_values: bool, seed: int = 0
    ) -> None:
        problem = problem_between(operands[0], out)
        roles = [*operands_of(kernel.spec, problem), output_of(kernel.spec, problem)]
        tensors = [_describe(role, x, with_values) for role, x in zip(roles, [*operands, out], strict=True)]
        machine = driver.machine()._replace(gpu=torch.cuda.get_device_name(out.device))
        self.case = Case(kernel, problem, seed, tensors, machine, str(torch.__version__))

    def write(self, directory: Path, *, force: bool = False) -> Path:
        return folder.write(self.case, directory, force=force)

    def add_output(self, directory: Path) -> None:
        folder.add_output(self.case, directory)


def _describe(role: Operand, x: torch.Tensor, with_values: bool) -> Tensor:
    """With the strides that `Launcher` passes."""
    down, across = (step * varies for step, varies in zip((0, 0, *x.stride())[-2:], role.varies, strict=True))
    between = batch_stride(x) if role.batches else 0
    matrices = x.detach().as_strided((len(x) if between else 1, *role.shape), (between, down, across))
    write = partial(_write_values, matrices.mT if down < across else matrices) if with_values else None
    return Tensor(role, (down, across), x.data_ptr() % _ALLOCATION_ALIGNMENT, write, between)


def _write_values(matrices: torch.Tensor, file: BinaryIO) -> None:
    """In pieces, since the GPU may be nearly full."""
    count = max(1, _PIECE_BYTES // (matrices.shape[2] * matrices.element_size()))
    for piece in chain.from_iterable(lines.split(count) for lines in matrices.view(_BITS[matrices.element_size()])):
        values = bytearray(piece.numel() * piece.element_size())
        torch.frombuffer(values, dtype=piece.dtype).view(piece.shape).copy_(piece)
        file.write(values)
