"""What a standalone program reproduces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from cutlass_backend.jit.driver import Machine
from cutlass_backend.kernels import Kernel
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.tensors import ALIGNMENT_BYTES, TensorSpec, output_of, tensors_of


class Tensor(NamedTuple):
    role: TensorSpec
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
        return self.captured or seeded_tensors(self.kernel.spec, self.problem)


def seeded_tensors(spec: GemmSpec, problem: Problem) -> list[Tensor]:
    """Packed, and no better aligned than the spec promises."""
    tensors = []
    for role in [*tensors_of(spec, problem), output_of(spec, problem)]:
        misalignment = spec.alignment % ALIGNMENT_BYTES if role.name in ("a", "b") else 0
        tensors.append(Tensor(role, role.strides, misalignment, batch_stride=role.batch_stride))
    return tensors
