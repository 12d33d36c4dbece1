"""What a standalone program reproduces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from cutlass_backend.driver import Machine
from cutlass_backend.spec import Kernel, Problem
from cutlass_backend.spec.operands import Operand, operands_of, output_of


class Tensor(NamedTuple):
    role: Operand
    strides: tuple[int, int]
    misalignment: int = 0  # in bytes
    write: Callable[[BinaryIO], None] | None = None  # its values, in the order of runner/tensor.h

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
        return self.captured or [Tensor(role, role.strides) for role in roles]
