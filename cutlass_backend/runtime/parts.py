"""Sorts a kernel's flat list of operands by what each is for."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from cutlass_backend.spec import GemmSpec

T = TypeVar("T")


class Part(Generic[T]):
    """What follows `a` for some columns of the output. A GEMM that is not in parts has one, for all of them."""

    def __init__(self, spec: GemmSpec, operands: Sequence[T], columns: slice) -> None:
        size, first_input = 1 + spec.side_operands, spec.weight_operands
        first_store = first_input + len(spec.epilogue.inputs)
        self.weights = [operands[start : start + size] for start in range(0, first_input, size)]  # b, then its sides
        self.inputs = operands[first_input:first_store]
        self.stores = operands[first_store:]
        self.columns = columns


def parts_of(spec: GemmSpec, after_a: Sequence[T], n: int) -> Iterator[Part[T]]:
    column, size = 0, spec.operands_per_part
    for index, width in enumerate(spec.widths(n)):
        yield Part(spec, after_a[index * size : (index + 1) * size], slice(column, column + width))
        column += width


def weight_places(spec: GemmSpec) -> list[int]:
    """Where every weight and its sides stand among all operands, with `a` at 0."""
    starts = range(1, 1 + spec.operands_per_part * len(spec.parts or [1]), spec.operands_per_part)
    return [start + offset for start in starts for offset in range(spec.weight_operands)]


def stores_in(spec: GemmSpec, operands: Sequence[T]) -> Sequence[T]:
    return operands[len(operands) - len(spec.epilogue.stores) :]


def n_of(spec: GemmSpec, first_width: int) -> int:
    return first_width // spec.parts[0] * sum(spec.parts) if spec.parts else first_width
