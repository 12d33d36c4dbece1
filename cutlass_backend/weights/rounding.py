"""Rounds a dense weight to the nearest codes. Scales are rounded first, so that their own error costs nothing."""

import torch

from cutlass_backend.runtime.quantized import CODE_DTYPES, pack_int4
from cutlass_backend.spec import WeightType
from cutlass_backend.weights.operands import weight_format
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.packing import Packing, Parts, row_chunks, write_rows

_LARGEST_CODE = {WeightType.INT8: 127, WeightType.FP8: 448}
_INT4_LOW, _INT4_HIGH = -8, 7


def round_to_nearest(weight: torch.Tensor, kind: WeightType, group_size: int | None) -> PackedWeight:
    """`weight` is finite, and `group_size` divides its K."""
    n, k = weight.shape
    scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    packing = Packing(n, k, group_size)
    weights = weight_format(CODE_DTYPES[kind], scale_dtype, kind is WeightType.INT4, False, group_size)
    parts = packing.allocate(weights, scale_dtype, weight.device)
    for rows in [] if weight.is_meta else row_chunks(n, k):
        groups = weight[rows].float().unflatten(1, (-1, group_size or k))
        rounded = _asymmetric(groups, scale_dtype) if kind is WeightType.INT4 else _symmetric(groups, scale_dtype, kind)
        write_rows(parts, rows.start, *rounded)
    return PackedWeight(parts, packing, weight.dtype)


def _symmetric(groups: torch.Tensor, scale_dtype: torch.dtype, kind: WeightType) -> tuple[torch.Tensor, Parts]:
    largest = _LARGEST_CODE[kind]
    scales = _round_up(groups.abs().amax(2) / largest, scale_dtype)
    overflows = scales.float() * largest > torch.finfo(scale_dtype).max
    scales = torch.where(overflows, _next(scales, -1), scales)
    codes = (groups / scales.unsqueeze(2)).clamp_(-largest, largest)
    if kind is WeightType.INT8:
        codes.round_()
    return codes.flatten(1).to(CODE_DTYPES[kind]), {"scales": scales}


def _asymmetric(groups: torch.Tensor, scale_dtype: torch.dtype) -> tuple[torch.Tensor, Parts]:
    """The range takes in zero, so that the zero point is one of the codes."""
    steps = _INT4_HIGH - _INT4_LOW
    low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
    scales = _round_up(high / steps - low / steps, scale_dtype)  # high - low may overflow
    points = _INT4_LOW - (low / scales).round_()
    finite = (torch.finfo(scale_dtype).max / scales.double()).floor_().clamp_(max=steps).float().unsqueeze(2)
    codes = (groups / scales.unsqueeze(2)).round_().clamp_(-finite, finite)
    codes = codes.add_(points.unsqueeze(2)).clamp_(_INT4_LOW, _INT4_HIGH)
    return pack_int4(codes.flatten(1).to(torch.int8)), {"scales": scales, "points": points}


def _round_up(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """So nothing is clipped, and a tiny scale does not become zero. A group of zeros gets a scale of one."""
    nearest = exact.to(dtype)
    return torch.where(nearest < exact, _next(nearest, 1), nearest).masked_fill_(exact == 0, 1)


def _next(positive: torch.Tensor, direction: int) -> torch.Tensor:
    return (positive.view(torch.int16) + direction).view(positive.dtype)
