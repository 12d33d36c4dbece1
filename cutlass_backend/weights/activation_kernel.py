"""`activations.quantize` as one Triton kernel. It is not specialised on any size, so a new one compiles nothing."""

# Triton has no types, and reads a kernel's annotations as its own.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP_TILE, TOKEN_TILE = (32, 128), (1, 4096)  # the rows of a program, and the columns of each of its steps
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # a fused multiply-add would skip one of torch's roundings
_SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).smallest_normal)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it has no bits left for a fraction


def quantize(values: Tensor, dtype: torch.dtype, is_grouped: bool) -> tuple[Tensor, Tensor]:
    """For contiguous values, whose last dimension is a multiple of 16."""
    *outer, width = values.shape
    codes, scales = torch.empty_like(values, dtype=dtype), values.new_empty((*outer, 1), dtype=torch.float32)
    count, tile = scales.numel(), GROUP_TILE if is_grouped else TOKEN_TILE
    with torch.cuda.device(values.get_device()):
        quantize_rows[(-(-count // tile[0]),)](values, codes, scales, count, width, *tile, **OPTIONS)
    return codes, scales


@triton.jit(do_not_specialize=["count"])
def quantize_rows(values, codes, scales, count, width, height: tl.constexpr, step: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    columns = tl.arange(0, step)[None, :]
    is_int8: tl.constexpr = codes.dtype.element_ty == tl.int8

    # Magnitudes are compared as integers, among which a NaN is the largest.
    largest, first = tl.zeros([height, 1], tl.int32), 0
    while first < width:
        x = tl.load(values + rows * width + first + columns, (rows < count) & (first + columns < width), other=0)
        magnitudes = x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest = tl.maximum(largest, tl.max(magnitudes, 1, keep_dims=True))
        first += step
    scale = largest.to(tl.float32, bitcast=True) * (1 / 127 if is_int8 else 1 / 448)
    scale = tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)
    tl.store(scales + rows, scale, rows < count)

    reciprocal, first = tl.div_rn(tl.full([height, 1], 1, tl.float32), scale), 0
    while first < width:
        places, is_inside = rows * width + first + columns, (rows < count) & (first + columns < width)
        scaled = tl.load(values + places, is_inside).to(tl.float32) * reciprocal
        tl.store(codes + places, scaled + _ROUNDER - _ROUNDER if is_int8 else scaled, is_inside)
        first += step
