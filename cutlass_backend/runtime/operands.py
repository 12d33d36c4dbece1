"""Reads dtypes, layouts and broadcasts off tensors, and makes random tensors that fit a spec."""

from collections.abc import Sequence

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import Broadcast, DType, GemmSpec, Layout, Problem

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.FP32: torch.float32}
ALIGNMENT = 8  # TMA's 16 bytes, in elements


def dtype_of(dtype: torch.dtype) -> DType:
    for ours, theirs in TORCH_DTYPES.items():
        if theirs == dtype:
            return ours
    raise UnsupportedError(f"there are no kernels for {dtype}")


def layout_of(name: str, size: Sequence[int], stride: Sequence[int], offset: int, preferred: Layout) -> Layout:
    """The layout in which TMA can read a matrix. Mirrors `tma_obstacle`, which has the last word at launch."""
    if offset % ALIGNMENT:
        raise UnsupportedError(f"{name} does not start on a 16-byte boundary")
    for layout in (preferred, *Layout):
        inner, outer = (1, 0) if layout is Layout.ROW else (0, 1)
        contiguous = size[inner] == 1 or stride[inner] == 1
        if contiguous and (size[outer] == 1 or (stride[outer] % ALIGNMENT == 0 and stride[outer] >= size[inner])):
            return layout
    raise UnsupportedError(
        f"{name} has strides {tuple(stride)}; one must be 1, and the other a multiple of {ALIGNMENT} without overlap"
    )


def broadcast_of(size: Sequence[object], stride: Sequence[object]) -> Broadcast:
    varies = [False, False, *(extent != 1 and step != 0 for extent, step in zip(size, stride, strict=True))]
    return next(broadcast for broadcast in Broadcast if broadcast.varies == tuple(varies[-2:]))


class RandomOperands:
    """Normally distributed operands, from a generator of their own so that the user's is untouched."""

    def __init__(self, spec: GemmSpec, device: torch.device) -> None:
        self._spec = spec
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, problem: Problem) -> list[torch.Tensor]:
        """`a`, `b` and the epilogue's inputs."""
        m, n, k = problem
        spec = self._spec
        operands = [self._aligned(m, k, spec.a_layout), self._aligned(k, n, spec.b_layout)]
        for node in spec.epilogue.inputs:
            down, across = node.broadcast.varies
            operands.append(self._normal(m if down else 1, n if across else 1, node.dtype))
        return operands

    def _aligned(self, rows: int, cols: int, layout: Layout) -> torch.Tensor:
        if layout is Layout.COLUMN:
            return self._aligned(cols, rows, Layout.ROW).t()
        return self._normal(rows, cols + -cols % ALIGNMENT, self._spec.dtype)[:, :cols]

    def _normal(self, rows: int, cols: int, dtype: DType) -> torch.Tensor:
        generator = self._generator
        return torch.randn(rows, cols, generator=generator, device=generator.device, dtype=TORCH_DTYPES[dtype])
