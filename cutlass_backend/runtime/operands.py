"""Reads dtypes, layouts and broadcasts off tensors, and makes random tensors that fit a spec."""

from collections.abc import Sequence

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.quantized import CODE_DTYPES
from cutlass_backend.spec import Broadcast, DType, GemmSpec, Layout, Problem, WeightFormat, WeightType, Zeros
from cutlass_backend.spec.sparsity import metadata_shape

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.FP16: torch.float16, DType.FP32: torch.float32}
ALIGNMENT_BYTES = 16  # TMA's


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
    """Normally distributed operands, from a generator of their own so that the user's is untouched."""

    def __init__(self, spec: GemmSpec, device: torch.device) -> None:
        self._spec = spec
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, problem: Problem) -> list[torch.Tensor]:
        """`a`, `b`, its scales and zeros or its metadata, and the epilogue's inputs."""
        m, n, k = problem
        spec = self._spec
        dtype = spec.operands or spec.dtype
        operands = [self._aligned(m, k, spec.a_layout, dtype)]
        if spec.weights:
            operands += self._quantized(spec.weights, k, n)
        else:
            operands.append(self._aligned(spec.b_rows(k), n, spec.b_layout, dtype))
        if spec.sparse:
            operands.append(self._metadata(n, k))
        for node in spec.epilogue.inputs:
            down, across = node.broadcast.varies
            operands.append(self._normal(m if down else 1, n if across else 1, node.dtype))
        return operands

    def _quantized(self, weights: WeightFormat, k: int, n: int) -> list[torch.Tensor]:
        """Integer codes are uniform over their whole range, and scales bring them to about the size of one."""
        operands = [self._aligned(weights.code_bytes(k), n, self._spec.b_layout, weights.dtype)]
        if weights.scale_dtype:
            scales, zeros = (self._aligned(weights.groups(k), n, Layout.ROW, weights.scale_dtype) for _ in range(2))
            scales /= 2 ** (weights.bits - 2)
            if weights.zeros is Zeros.POINT:
                zeros.mul_(2 ** (weights.bits - 2)).round_().clamp_(-(2 ** (weights.bits - 1)), 2 ** (weights.bits - 1))
            operands += [scales, zeros][: weights.side_operands]
        return operands

    def _metadata(self, n: int, k: int) -> torch.Tensor:
        """Any of the six pairs of places, in every group. The layout therefore does not matter."""
        generator = self._generator
        pairs = torch.randint(
            6, (*metadata_shape(n, k), 2), generator=generator, device=generator.device, dtype=torch.uint8
        )
        low, high = (4 + pairs + 3 * (pairs >= 1).byte() + 2 * (pairs >= 3).byte()).unbind(2)  # 4, 8, 9, 12, 13, 14
        return torch.bitwise_or(low, high << 4)

    def _aligned(self, rows: int, cols: int, layout: Layout, dtype: DType | WeightType) -> torch.Tensor:
        if layout is Layout.COLUMN:
            return self._aligned(cols, rows, Layout.ROW, dtype).t()
        if isinstance(dtype, DType):
            return self._normal(rows, cols + -cols % (ALIGNMENT_BYTES // dtype.bytes), dtype)[:, :cols]
        return self._codes(rows, cols + -cols % ALIGNMENT_BYTES, dtype)[:, :cols]

    def _codes(self, rows: int, cols: int, dtype: WeightType) -> torch.Tensor:
        if dtype is WeightType.FP8:
            return self._normal(rows, cols, DType.BF16).mul_(1 if self._spec.operands else 32).to(CODE_DTYPES[dtype])
        codes = torch.empty(rows, cols, dtype=CODE_DTYPES[dtype], device=self._generator.device)
        return codes.view(torch.uint8).random_(generator=self._generator).view(codes.dtype)

    def _normal(self, rows: int, cols: int, dtype: DType) -> torch.Tensor:
        generator = self._generator
        return torch.randn(rows, cols, generator=generator, device=generator.device, dtype=TORCH_DTYPES[dtype])
