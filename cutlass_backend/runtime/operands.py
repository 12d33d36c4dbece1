"""Reads dtypes, layouts and broadcasts off tensors."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.quantized import CODE_DTYPES
from cutlass_backend.spec import Arch, Broadcast, DType, Epilogue, GemmSpec, Layout, Problem, SpecialType, WeightType
from cutlass_backend.spec.operands import ALIGNMENT_BYTES, Bits, Element, Operand, output_of

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.FP32: torch.float32}
_SPECIAL_DTYPES = {SpecialType.BOOL: torch.bool, SpecialType.INT32: torch.int32, SpecialType.E5M2: torch.float8_e5m2}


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
    for layout, (_, pitch) in _lines(size, stride, preferred).items():
        if pitch % unit == 0:
            return layout
    raise UnsupportedError(
        f"{name} has strides {tuple(stride)}; one must be 1, and the other a multiple of {unit} without overlap"
    )


def _lines(size: Sequence[int], stride: Sequence[int], preferred: Layout) -> dict[Layout, tuple[int, int]]:
    """The width and pitch of a matrix's lines, in each layout that it has. A single line has a pitch of zero."""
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
    families.serving(GemmSpec(dtype), Problem(a.size[0], b.size[1], a.size[1]), arch)
    a_layout, a_alignment = _placement("a", a, Layout.ROW, dtype, arch)
    b_layout, b_alignment = _placement("b", b, Layout.COLUMN, dtype, arch)
    alignment = min(a_alignment, b_alignment)
    return GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, epilogue=epilogue, alignment=alignment)


def _placement(name: str, x: Strided, preferred: Layout, dtype: DType, arch: Arch) -> tuple[Layout, int]:
    """A layout, and an alignment in bytes."""
    if arch is Arch.SM90:
        return layout_of(name, *x, preferred, dtype.bytes), ALIGNMENT_BYTES
    # The width counts too, so that a kernel which was tuned at a rounder size still loads whole vectors.
    for layout, (width, pitch) in _lines(x.size, x.stride, preferred).items():
        return layout, gcd(ALIGNMENT_BYTES, dtype.bytes * gcd(x.offset, width, pitch))
    raise UnsupportedError(f"{name} has strides {tuple(x.stride)}; one must be 1, without overlap")


def broadcast_of(size: Sequence[object], stride: Sequence[object]) -> Broadcast:
    varies = [False, False, *(extent != 1 and step != 0 for extent, step in zip(size, stride, strict=True))]
    return next(broadcast for broadcast in Broadcast if broadcast.varies == tuple(varies[-2:]))


def size_of(operand: Operand) -> tuple[int, ...]:
    return operand.shape if operand.batches is None else (operand.batches, *operand.shape)


def empty_output(spec: GemmSpec, problem: Problem, device: torch.device) -> torch.Tensor:
    return torch.empty(size_of(output_of(spec, problem)), dtype=torch_dtype(spec.out_dtype), device=device)


def problem_between(a: torch.Tensor, out: torch.Tensor) -> Problem:
    *batches, m, n = out.shape
    return Problem(m, n, a.shape[-1], *batches)
