"""The tensors that a kernel takes at a given size: their order, their shapes, and random values for them."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from cutlass_backend.spec.formats import SCALE_BLOCK, metadata_shape, semi_structured_shape
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, GemmSpec, Operand, Problem
from cutlass_backend.spec.tags import Broadcast, DType, Layout, SpecialType, Tag, WeightType, Zeros

_FP8_CODE_SPREAD = 32
_SEQUENCES = 3  # in the M of an input that broadcasts over a part of it
_TITLES = {
    "scales": "the matrix of scales",
    "zeros": "the matrix of zeros",
    "metadata": "the metadata",
    "rowscales": "the matrix of a's scales",
    "offsets": "the vector of offsets",
    "indices": "the vector of indices",
    "norm": "the norm's weight",
}
T = TypeVar("T")


class Bits(Tag):
    METADATA = "metadata"


Element = DType | WeightType | SpecialType | Bits  # int4 and metadata count in bytes


class TensorSpec(NamedTuple):
    """One tensor of a kernel. Its random floats are normal, with a deviation of `spread`; integers are uniform.

    Random offsets send each of `whole_up_to` rows to any group, and random indices are below `whole_up_to`.
    """

    name: str
    element: Element
    shape: tuple[int, int]
    layout: Layout = Layout.ROW
    varies: tuple[bool, bool] = (True, True)  # a kernel gets a stride of zero where it does not
    is_aligned: bool = True
    spread: float = 1
    whole_up_to: int = 0  # unless it is zero, values are rounded and clamped
    batches: int | None = None  # the extent of a first dimension, of batches or groups
    is_written: bool = False
    has_any_rows: bool = False  # a kernel is told how many, and `shape` has only a typical number

    @property
    def title(self) -> str:
        """Its name in an error message."""
        return _TITLES.get(self.name, self.name.replace("input", "input "))

    @property
    def element_bytes(self) -> int:
        return self.element.bytes if isinstance(self.element, DType | SpecialType) else 1

    @property
    def bytes(self) -> int:
        return (self.batches or 1) * self.shape[0] * self.shape[1] * self.element_bytes

    @property
    def batch_stride(self) -> int:
        """The elements from one batch to the next, with no gap. Zero without batches."""
        return self.shape[self.layout is Layout.COLUMN] * self.pitch if self.batches else 0

    @property
    def pitch(self) -> int:
        """The leading dimension, with no more padding than alignment needs."""
        width = self.shape[self.layout is Layout.ROW]
        unit = ALIGNMENT_BYTES // self.element_bytes
        return width + -width % unit if self.is_aligned else width

    @property
    def strides(self) -> tuple[int, int]:
        down, across = (self.pitch, 1) if self.layout is Layout.ROW else (1, self.pitch)
        return down * self.varies[0], across * self.varies[1]


def tensors_of(spec: GemmSpec, problem: Problem, a_rows: int | None = None) -> list[TensorSpec]:
    """A kernel's tensors, in its order. Names count the weights after the first: "b", "b_1", "b_2".

    A gathered `a` may have any number of rows, and has M by default.
    """
    m = a_rows if spec.gathered and a_rows is not None else problem.m
    k, groups = problem.k, problem.batches if spec.grouped else None
    operands = [TensorSpec("a", _element(spec.a), (m, k), spec.a_layout)]
    for part, n in enumerate(spec.widths(problem.n)):
        weight = [x._replace(batches=groups) for x in _weight_operands(spec, n, k)]
        second = _numbered(weight, 1) if spec.gated else []
        operands += _numbered(
            [*weight, *second, *_row_operands(spec, problem, m), *_epilogue_operands(spec, m, n, groups)], part
        )
    operands += _prologue_operands(spec, m, k)
    return [operand._replace(batches=problem.batches) for operand in operands] if spec.batched else operands


def output_of(spec: GemmSpec, problem: Problem) -> TensorSpec:
    batches = problem.batches if spec.batched or spec.grouped_k else None
    return TensorSpec("out", spec.out_dtype, (problem.m, problem.n), is_aligned=False, batches=batches, is_written=True)


def _numbered(operands: list[TensorSpec], number: int) -> list[TensorSpec]:
    return [operand._replace(name=f"{operand.name}_{number}") for operand in operands] if number else operands


def _element(operand: Operand) -> Element:
    return DType.FP32 if operand.dtype is SpecialType.TF32 else operand.dtype


def _weight_operands(spec: GemmSpec, n: int, k: int) -> list[TensorSpec]:
    b = TensorSpec("b", _element(spec.b), (spec.b_rows(k), n), spec.b_layout)
    bits_shape = semi_structured_shape(n, k) if spec.semi_structured else metadata_shape(n, k)
    extras = [TensorSpec("metadata", Bits.METADATA, bits_shape)] if spec.sparse else []
    if weights := spec.weights:
        b = b._replace(spread=_FP8_CODE_SPREAD)
        if weights.scale_dtype:
            by_group = TensorSpec(
                "", weights.scale_dtype, (weights.groups(k), n), varies=(bool(weights.group_size), True)
            )
            typical_code = 2 ** (weights.bits - 2)
            zeros = by_group._replace(name="zeros")
            if weights.zeros is Zeros.POINT:
                zeros = zeros._replace(spread=typical_code, whole_up_to=2 * typical_code)
            extras = [by_group._replace(name="scales", spread=1 / typical_code), zeros][: weights.extra_tensors]
    if spec.block_scaled:
        extras = [TensorSpec("scales", DType.FP32, (scale_blocks(k), scale_blocks(n)), Layout.COLUMN, is_aligned=False)]
    return [b, *extras]


def scale_blocks(extent: int) -> int:
    return (extent + SCALE_BLOCK - 1) // SCALE_BLOCK


def _row_operands(spec: GemmSpec, problem: Problem, a_rows: int) -> list[TensorSpec]:
    m, _, k, groups = problem

    def vector(name: str, length: int, limit: int) -> TensorSpec:
        return TensorSpec(
            name, SpecialType.INT32, (1, length), varies=(False, True), is_aligned=False, whole_up_to=limit
        )

    scales = TensorSpec("rowscales", DType.FP32, (a_rows, scale_blocks(k)), Layout.COLUMN, is_aligned=False)
    offsets = vector("offsets", groups, k if spec.grouped_k else m)
    return [scales] * spec.block_scaled + [offsets] * spec.has_offsets + [vector("indices", m, a_rows)] * spec.gathered


def _epilogue_operands(spec: GemmSpec, m: int, n: int, groups: int | None) -> list[TensorSpec]:
    inputs = []
    for node in spec.epilogue.inputs:
        down, across = varies = node.broadcast.varies
        rows = {Broadcast.RUNS: min(m, _SEQUENCES), Broadcast.PERIODIC: -(-m // _SEQUENCES)}.get(node.broadcast, m)
        shape = rows if down else 1, n if across else 1
        role = TensorSpec(f"input{node.index}", node.dtype, shape, varies=varies, is_aligned=False)
        role = role._replace(has_any_rows=node.broadcast.is_partial)
        inputs.append(role if down else role._replace(batches=groups))
    stores = [
        TensorSpec(f"store{x.index}", x.dtype, (m, n), is_aligned=False, is_written=True) for x in spec.epilogue.stores
    ]
    return inputs + stores


def _prologue_operands(spec: GemmSpec, m: int, k: int) -> list[TensorSpec]:
    if not (prologue := spec.prologue):
        return []
    weight = TensorSpec("norm", spec.dtype, (1, k), varies=(False, True))
    residual = TensorSpec("residual", spec.dtype, (m, k))
    total = residual._replace(name="sum", is_written=True)
    return [weight] * prologue.has_weight + [residual, total] * prologue.adds_residual


class Part(Generic[T]):
    """The tensors after `a` that make some columns of the output. Without horizontal fusion there is one part."""

    def __init__(self, spec: GemmSpec, operands: Sequence[T], columns: slice) -> None:
        size, first_input = 1 + spec.b.extra_tensors, spec.weight_operands + spec.row_operands
        first_store = first_input + len(spec.epilogue.inputs)
        self.weights = [
            operands[start : start + size] for start in range(0, spec.weight_operands, size)
        ]  # b, then its scales, zeros or metadata
        of_rows = iter(operands[spec.weight_operands : first_input])
        self.a_scales = next(of_rows) if spec.block_scaled else None
        self.offsets = next(of_rows) if spec.has_offsets else None
        self.indices = next(of_rows) if spec.gathered else None
        self.inputs = operands[first_input:first_store]
        self.stores = operands[first_store:]
        self.columns = columns


def parts_of(spec: GemmSpec, after_a: Sequence[T], n: int) -> Iterator[Part[T]]:
    column, size = 0, spec.operands_per_part
    for index, width in enumerate(spec.widths(n)):
        yield Part(spec, after_a[index * size : (index + 1) * size], slice(column, column + width))
        column += width


def weight_places(spec: GemmSpec) -> list[int]:
    """The indices of every weight, and of its scales, zeros and metadata, among all tensors, with `a` at 0."""
    starts = range(1, spec.first_prologue_operand, spec.operands_per_part)
    return [start + offset for start in starts for offset in range(spec.weight_operands)]


def stores_in(spec: GemmSpec, operands: Sequence[T]) -> Sequence[T]:
    """The tensors that a kernel writes beside its result: the epilogue's intermediates, or the prologue's sum."""
    count = len(spec.epilogue.stores) + bool(spec.prologue and spec.prologue.adds_residual)
    return operands[len(operands) - count :]


def prologue_operands_in(spec: GemmSpec, after_a: Sequence[T]) -> Sequence[T]:
    return after_a[spec.first_prologue_operand - 1 :]


def n_of(spec: GemmSpec, first_width: int) -> int:
    return first_width // spec.parts[0] * sum(spec.parts) if spec.parts else first_width
