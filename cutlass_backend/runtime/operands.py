"""Converts between torch tensors and specs: dtypes, layouts, strides and random operands."""

from collections.abc import Sequence
from math import gcd
from operator import mul
from typing import NamedTuple

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.compressed import CODE_DTYPES
from cutlass_backend.spec import Arch, Broadcast, DType, Epilogue, GemmSpec, Layout, Problem, SpecialType, WeightType
from cutlass_backend.spec.tensors import ALIGNMENT_BYTES, Bits, Element, TensorSpec, output_of, tensors_of

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.FP32: torch.float32}
_SPECIAL_DTYPES = {SpecialType.BOOL: torch.bool, SpecialType.INT32: torch.int32, SpecialType.E5M2: torch.float8_e5m2}
Strides = tuple[tuple[int, ...], ...]  # of `a` and `b`, or empty if they are those of random operands


def torch_dtype(element: Element) -> torch.dtype:
    if isinstance(element, Bits):
        return torch.uint8
    if isinstance(element, SpecialType):
        return _SPECIAL_DTYPES[element]
    return TORCH_DTYPES[element] if isinstance(element, DType) else CODE_DTYPES[element]


def dtype_of(dtype: torch.dtype) -> DType:
    for ours, theirs in TORCH_DTYPES.items():
        if theirs == dtype:
            return ours
    raise UnsupportedError(f"there are no kernels for {dtype}")


def weight_type_of(dtype: torch.dtype) -> WeightType:
    for ours, theirs in CODE_DTYPES.items():
        if theirs == dtype:
            return ours
    raise UnsupportedError(f"there are no kernels for weights of {dtype}")


def layout_of(
    name: str, size: Sequence[int], stride: Sequence[int], offset: int, preferred: Layout, element_bytes: int = 2
) -> Layout:
    """The layout in which TMA can read a matrix. Mirrors `obstacle` in operands.h, which decides at launch."""
    unit = ALIGNMENT_BYTES // element_bytes
    if offset % unit:
        raise UnsupportedError(f"{name} does not start on a 16-byte boundary")
    for layout, (_, pitch) in _layouts(size, stride, preferred).items():
        if pitch % unit == 0:
            return layout
    raise UnsupportedError(
        f"{name} has strides {tuple(stride)}; one must be 1, and the other a multiple of {unit} without overlap"
    )


def _layouts(size: Sequence[int], stride: Sequence[int], preferred: Layout) -> dict[Layout, tuple[int, int]]:
    """The contiguous extent and the leading dimension, for each layout that a matrix has. A vector's is zero."""
    found = {}
    for layout in (preferred, *Layout):
        inner, outer = (1, 0) if layout is Layout.ROW else (0, 1)
        if (size[inner] == 1 or stride[inner] == 1) and (size[outer] == 1 or stride[outer] >= size[inner]):
            found[layout] = size[inner], stride[outer] * (size[outer] > 1)
    return found


class Strided(NamedTuple):
    size: Sequence[int]
    stride: Sequence[int]
    offset: int  # in elements, from a 16-byte boundary


def dense_spec(dtype: DType, a: Strided, b: Strided, arch: Arch, epilogue: Epilogue) -> GemmSpec:
    """The spec that reads these operands where they are. Raises UnsupportedError."""
    # Asked first, since a wrong dtype or size says more than the strides that come with it.
    registry.serving(GemmSpec(dtype), Problem(a.size[0], b.size[1], a.size[1]), arch)
    a_layout, a_alignment = _placement("a", a, Layout.ROW, dtype, arch)
    b_layout, b_alignment = _placement("b", b, Layout.COLUMN, dtype, arch)
    alignment = min(a_alignment, b_alignment)
    return GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, epilogue=epilogue, alignment=alignment)


def _placement(name: str, x: Strided, preferred: Layout, dtype: DType, arch: Arch) -> tuple[Layout, int]:
    """A matrix's layout, and its alignment in bytes."""
    if arch is Arch.SM90:
        return layout_of(name, *x, preferred, dtype.bytes), ALIGNMENT_BYTES
    # The width counts too, so that a kernel which was tuned at a rounder size still loads whole vectors.
    for layout, (width, pitch) in _layouts(x.size, x.stride, preferred).items():
        return layout, gcd(ALIGNMENT_BYTES, dtype.bytes * gcd(x.offset, width, pitch))
    raise UnsupportedError(f"{name} has strides {tuple(x.stride)}; one must be 1, without overlap")


def broadcast_of(size: Sequence[object], stride: Sequence[object]) -> Broadcast:
    varies = [False, False, *(extent != 1 and step != 0 for extent, step in zip(size, stride, strict=True))]
    return next(broadcast for broadcast in Broadcast if broadcast.varies == tuple(varies[-2:]))


def size_of(operand: TensorSpec) -> tuple[int, ...]:
    return operand.shape if operand.batches is None else (operand.batches, *operand.shape)


def empty_output(spec: GemmSpec, problem: Problem, device: torch.device) -> torch.Tensor:
    return torch.empty(size_of(output_of(spec, problem)), dtype=torch_dtype(spec.out_dtype), device=device)


def problem_between(a: torch.Tensor, out: torch.Tensor, b: torch.Tensor | None = None) -> Problem:
    """Only `b` tells how many groups a grouped GEMM has."""
    *batches, m, n = out.shape
    return Problem(m, n, a.shape[-1], *(batches or (() if b is None else b.shape[:-2])))


def output_size(spec: GemmSpec, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The size of the result for a kernel's tensors, whose own sizes may be symbolic. It is not for `parts`."""
    a, b, *_ = tensors
    last = tensors[spec.weight_operands + spec.row_operands]  # any indices, or else any offsets
    batches = (last.numel(),) if spec.grouped_k else a.shape[:-2]
    return *batches, last.numel() if spec.gathered else a.shape[-2], b.shape[-1]


class RandomOperands:
    """Random tensors that fit a spec. They come from a generator of their own, so that the user's is untouched."""

    def __init__(self, spec: GemmSpec, device: torch.device) -> None:
        self._spec = spec
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, problem: Problem) -> list[torch.Tensor]:
        return [self._matrix(operand) for operand in tensors_of(self._spec, problem)]

    def _matrix(self, operand: TensorSpec) -> torch.Tensor:
        is_row_major = operand.layout is Layout.ROW
        outer, width = operand.shape if is_row_major else reversed(operand.shape)
        # No better aligned than the spec promises, or cuBLAS would be timed on easier operands than it will get.
        skipped_bytes = self._spec.alignment % ALIGNMENT_BYTES if operand.name in ("a", "b") else 0
        skipped = skipped_bytes // torch_dtype(operand.element).itemsize
        size = (*size_of(operand)[:-2], outer, skipped + operand.pitch)
        values = self._values(operand, size)[..., skipped : skipped + width]
        return values if is_row_major else values.mT

    def _values(self, operand: TensorSpec, size: tuple[int, ...]) -> torch.Tensor:
        element, generator = operand.element, self._generator
        if isinstance(element, Bits):  # any of the six pairs of places, in every group, so the layout does not matter
            pairs = torch.randint(6, (*size, 2), generator=generator, device=generator.device, dtype=torch.uint8)
            low, high = (4 + pairs + 3 * (pairs >= 1).byte() + 2 * (pairs >= 3).byte()).unbind(2)  # 4, 8, 9, 12, 13, 14
            return torch.bitwise_or(low, high << 4)
        dtype = torch_dtype(element)
        if element is SpecialType.INT32:
            return self._routing(operand)
        if dtype == torch.bool:
            return torch.randint(2, size, generator=generator, device=generator.device, dtype=dtype)
        if not dtype.is_floating_point:
            return (
                torch.empty(size, dtype=torch.uint8, device=generator.device).random_(generator=generator).view(dtype)
            )
        drawn = dtype if isinstance(element, DType) else torch.bfloat16
        values = torch.randn(size, generator=generator, device=generator.device, dtype=drawn).mul_(operand.spread)
        if limit := operand.whole_up_to:
            values.round_().clamp_(-limit, limit)
        return values.to(dtype)

    def _routing(self, operand: TensorSpec) -> torch.Tensor:
        generator, (_, length), rows = self._generator, operand.shape, operand.whole_up_to
        if operand.name == "indices":
            return torch.randint(rows, (1, length), generator=generator, device=generator.device, dtype=torch.int32)
        groups = torch.randint(length, (rows,), generator=generator, device=generator.device)
        return torch.bincount(groups, minlength=length).cumsum(0, dtype=torch.int32)[None]


def unless_usual(spec: GemmSpec, problem: Problem, strides: Sequence[Sequence[int]]) -> Strides:
    roles = tensors_of(spec, problem)[:2]
    given = tuple(map(_significant, roles, strides))
    return () if given == tuple(_significant(role, _usual(role)) for role in roles) else given


def span_of(size: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + int(sum(map(mul, size, strides))) - sum(strides)


def with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy of `x` with other strides and the same alignment."""
    offset = int(x.storage_offset())
    copy = x.new_empty(offset + span_of(x.shape, strides)).as_strided(x.shape, strides, offset)
    fill(copy, x)
    return copy


def fill(x: torch.Tensor, values: torch.Tensor) -> None:
    """`copy_`, for an `x` that may be broadcast."""
    x = x[(None,) * (values.dim() - x.dim())]
    distinct = tuple(slice(extent if step else 1) for extent, step in zip(x.shape, x.stride(), strict=True))
    x[distinct] = values[distinct]


def _usual(role: TensorSpec) -> tuple[int, ...]:
    return role.strides if role.batches is None else (role.batch_stride, *role.strides)


def _significant(role: TensorSpec, strides: Sequence[int]) -> tuple[int, ...]:
    """Strides, with the usual one for any extent of one, whose stride is arbitrary."""
    return tuple(
        x if extent > 1 else usual for x, usual, extent in zip(strides, _usual(role), size_of(role), strict=True)
    )
