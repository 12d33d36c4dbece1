"""The matrices that a spec takes at a given size, and the random values that stand in for real ones."""

from typing import NamedTuple

from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, GemmSpec, Problem
from cutlass_backend.spec.sparsity import metadata_shape, semi_structured_shape
from cutlass_backend.spec.tags import DType, Layout, SpecialType, Tag, WeightType, Zeros

_FP8_CODE_SPREAD = 32
_TITLES = {"scales": "the matrix of scales", "zeros": "the matrix of zeros", "metadata": "the metadata"}


class Bits(Tag):
    METADATA = "metadata"


Element = DType | WeightType | SpecialType | Bits  # int4 and metadata count in bytes


class Operand(NamedTuple):
    """Random floats are normal, with a deviation of `spread`. Random codes and metadata are uniform."""

    name: str
    element: Element
    shape: tuple[int, int]
    layout: Layout = Layout.ROW
    varies: tuple[bool, bool] = (True, True)  # a kernel gets a stride of zero where it does not
    is_aligned: bool = True
    spread: float = 1
    whole_up_to: int = 0  # unless it is zero, values are rounded and clamped
    batches: int | None = None  # the extent of a first dimension, in a batched GEMM
    is_written: bool = False

    @property
    def title(self) -> str:
        """What an error calls it."""
        return _TITLES.get(self.name, self.name.replace("input", "input "))

    @property
    def element_bytes(self) -> int:
        return self.element.bytes if isinstance(self.element, DType | SpecialType) else 1

    @property
    def bytes(self) -> int:
        return (self.batches or 1) * self.shape[0] * self.shape[1] * self.element_bytes

    @property
    def batch_stride(self) -> int:
        """From one batch to the next, with no gap. Zero without batches."""
        return self.shape[self.layout is Layout.COLUMN] * self.pitch if self.batches else 0

    @property
    def pitch(self) -> int:
        """From one line to the next, with no more padding than it needs."""
        width = self.shape[self.layout is Layout.ROW]
        unit = ALIGNMENT_BYTES // self.element_bytes
        return width + -width % unit if self.is_aligned else width

    @property
    def strides(self) -> tuple[int, int]:
        down, across = (self.pitch, 1) if self.layout is Layout.ROW else (1, self.pitch)
        return down * self.varies[0], across * self.varies[1]


def operands_of(spec: GemmSpec, problem: Problem) -> list[Operand]:
    """In the order that `GemmSpec` gives. Names count the weights after the first: "b", "b_1", "b_2"."""
    m, k = problem.m, problem.k
    operands = [Operand("a", _element(spec, "a"), (m, k), spec.a_layout)]
    for part, n in enumerate(spec.widths(problem.n)):
        weight = _weight_operands(spec, n, k)
        second = _numbered(weight, 1) if spec.gated else []
        operands += _numbered([*weight, *second, *_epilogue_operands(spec, m, n)], part)
    return [operand._replace(batches=problem.batches) for operand in operands] if spec.batched else operands


def output_of(spec: GemmSpec, problem: Problem) -> Operand:
    batches = problem.batches if spec.batched else None
    return Operand("out", spec.out_dtype, (problem.m, problem.n), is_aligned=False, batches=batches, is_written=True)


def _numbered(operands: list[Operand], number: int) -> list[Operand]:
    return [operand._replace(name=f"{operand.name}_{number}") for operand in operands] if number else operands


def _element(spec: GemmSpec, name: str) -> Element:
    return SpecialType.E5M2 if spec.e5m2 == name else spec.operands or spec.dtype


def _weight_operands(spec: GemmSpec, n: int, k: int) -> list[Operand]:
    b = Operand("b", _element(spec, "b"), (spec.b_rows(k), n), spec.b_layout)
    bits_shape = semi_structured_shape(n, k) if spec.semi_structured else metadata_shape(n, k)
    sides = [Operand("metadata", Bits.METADATA, bits_shape)] if spec.sparse else []
    if weights := spec.weights:
        b = b._replace(element=weights.dtype, spread=_FP8_CODE_SPREAD)
        if weights.scale_dtype:
            side = Operand("", weights.scale_dtype, (weights.groups(k), n), varies=(bool(weights.group_size), True))
            typical_code = 2 ** (weights.bits - 2)
            zeros = side._replace(name="zeros")
            if weights.zeros is Zeros.POINT:
                zeros = zeros._replace(spread=typical_code, whole_up_to=2 * typical_code)
            sides = [side._replace(name="scales", spread=1 / typical_code), zeros][: weights.side_operands]
    return [b, *sides]


def _epilogue_operands(spec: GemmSpec, m: int, n: int) -> list[Operand]:
    inputs = []
    for node in spec.epilogue.inputs:
        down, across = varies = node.broadcast.varies
        shape = m if down else 1, n if across else 1
        inputs.append(Operand(f"input{node.index}", node.dtype, shape, varies=varies, is_aligned=False))
    stores = [
        Operand(f"store{x.index}", x.dtype, (m, n), is_aligned=False, is_written=True) for x in spec.epilogue.stores
    ]
    return inputs + stores
