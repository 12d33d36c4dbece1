"""Reads dtypes, layouts and broadcasts off tensors, and makes random tensors that fit a spec."""

from collections.abc import Sequence

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.quantized import CODE_DTYPES
from cutlass_backend.spec import Broadcast, DType, GemmSpec, Layout, Problem, WeightType
from cutlass_backend.spec.operands import ALIGNMENT_BYTES, Bits, Element, Operand, operands_of

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.FP32: torch.float32}


def torch_dtype(element: Element) -> torch.dtype:
    if isinstance(element, Bits):
        return torch.uint8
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
    for layout in (preferred, *Layout):
        inner, outer = (1, 0) if layout is Layout.ROW else (0, 1)
        contiguous = size[inner] == 1 or stride[inner] == 1
        if contiguous and (size[outer] == 1 or (stride[outer] % unit == 0 and stride[outer] >= size[inner])):
            return layout
    raise UnsupportedError(
        f"{name} has strides {tuple(stride)}; one must be 1, and the other a multiple of {unit} without overlap"
    )


def broadcast_of(size: Sequence[object], stride: Sequence[object]) -> Broadcast:
    varies = [False, False, *(extent != 1 and step != 0 for extent, step in zip(size, stride, strict=True))]
    return next(broadcast for broadcast in Broadcast if broadcast.varies == tuple(varies[-2:]))


class RandomOperands:
    """From a generator of their own, so that the user's is untouched."""

    def __init__(self, spec: GemmSpec, device: torch.device) -> None:
        self._spec = spec
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, problem: Problem) -> list[torch.Tensor]:
        return [self._matrix(operand) for operand in operands_of(self._spec, problem)]

    def _matrix(self, operand: Operand) -> torch.Tensor:
        is_row_major = operand.layout is Layout.ROW
        lines, width = operand.shape if is_row_major else reversed(operand.shape)
        values = self._values(operand, (lines, operand.pitch))[:, :width]
        return values if is_row_major else values.t()

    def _values(self, operand: Operand, size: tuple[int, int]) -> torch.Tensor:
        element, generator = operand.element, self._generator
        if isinstance(element, Bits):  # any of the six pairs of places, in every group, so the layout does not matter
            pairs = torch.randint(6, (*size, 2), generator=generator, device=generator.device, dtype=torch.uint8)
            low, high = (4 + pairs + 3 * (pairs >= 1).byte() + 2 * (pairs >= 3).byte()).unbind(2)  # 4, 8, 9, 12, 13, 14
            return torch.bitwise_or(low, high << 4)
        dtype = torch_dtype(element)
        if not dtype.is_floating_point:
            return (
                torch.empty(size, dtype=torch.uint8, device=generator.device).random_(generator=generator).view(dtype)
            )
        drawn = dtype if isinstance(element, DType) else torch.bfloat16
        values = torch.randn(size, generator=generator, device=generator.device, dtype=drawn).mul_(operand.spread)
        if limit := operand.whole_up_to:
            values.round_().clamp_(-limit, limit)
        return values.to(dtype)
