"""What a standalone program reproduces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from cutlass_backend.driver import Machine
from cutlass_backend.spec import Kernel, Layout, Problem
from cutlass_backend.spec.operands import Operand, operands_of, output_of


class Tensor(NamedTuple):
    role: Operand
    strides: tuple[int, int]
    misalignment: int = 0  # in bytes
    write: Callable[[BinaryIO], None] | None = None  # its values, in the order of runner/tensor.h
    batch_stride: int = 0  # zero where all batches share one matrix

    @property
    def file(self) -> str:
        return f"tensors/{self.role.name}.bin"


@dataclass(frozen=True)
class Case:
    kernel: Kernel
    problem: Problem
    seed: int = 0
    captured: Sequence[Tensor] = ()
    machine: Machine | None = None
    torch_version: str | None = None

    @property
    def tensors(self) -> Sequence[Tensor]:
        """The operands, then the output."""
        roles = [*operands_of(self.kernel.spec, self.problem), output_of(self.kernel.spec, self.problem)]
        return self.captured or [Tensor(role, role.strides, batch_stride=_packed_batch_stride(role)) for role in roles]


def _packed_batch_stride(role: Operand) -> int:
    return role.shape[role.layout is Layout.COLUMN] * role.pitch if role.batches else 0
