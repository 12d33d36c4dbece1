"""Rounds a dense weight to the nearest codes. Scales are rounded first, so that their own error costs nothing."""

import torch

from cutlass_backend.runtime.compressed import CODE_DTYPES, pack_int4
from cutlass_backend.spec import WeightType
from cutlass_backend.weights.operands import weight_format
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.packing import Packing, Parts, row_chunks, write_rows
from cutlass_backend.weights.tokens import LARGEST_CODES

_INT4_LOW, _INT4_HIGH = -8, 7
_RANGE_SHARES = (1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87)  # a narrower range has finer steps, but clips
_ERROR_POWER = 4  # squares would clip the outliers, which matter more to a model than their size suggests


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
    largest = LARGEST_CODES[CODE_DTYPES[kind]]
    scales = _round_up(groups.abs().amax(2) / largest, scale_dtype)
    overflows = scales.float() * largest > torch.finfo(scale_dtype).max
    scales = torch.where(overflows, _next(scales, -1), scales)
    codes = (groups / scales.unsqueeze(2)).clamp_(-largest, largest)
    if kind is WeightType.INT8:
        codes.round_()
    return codes.flatten(1).to(CODE_DTYPES[kind]), {"scales": scales}


def _asymmetric(groups: torch.Tensor, scale_dtype: torch.dtype) -> tuple[torch.Tensor, Parts]:
    """Tries a few ranges for each group, and keeps the best. Each takes in zero, so the zero point is a code."""
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    middle, radius = high / 2 + low / 2, high / 2 - low / 2  # high - low may overflow
    full_scale = radius / ((_INT4_HIGH - _INT4_LOW) / 2)
    scales = _round_up(torch.stack([full_scale * share for share in _RANGE_SHARES]), scale_dtype).float()
    points = ((_INT4_HIGH + _INT4_LOW) / 2 - middle / scales).round_().clamp_(_INT4_LOW, _INT4_HIGH)
    finite = (torch.finfo(scale_dtype).max / scales).floor_()  # the most steps that do not overflow
    down, up = (_INT4_LOW - points).maximum(-finite), (_INT4_HIGH - points).minimum(finite)

    errors = torch.stack([_error(groups, *grid) for grid in zip(scales, down, up, strict=True)])
    best = (errors * (scales / scales[0]) ** _ERROR_POWER).argmin(0, keepdim=True)
    scales, points, down, up = (x.gather(0, best)[0] for x in (scales, points, down, up))
    codes = (groups / scales).round_().clamp_(down, up).add_(points)
    return pack_int4(codes.flatten(1).to(torch.int8)), {"scales": scales.squeeze(2), "points": points.squeeze(2)}


def _error(groups: torch.Tensor, scales: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """In units of each scale, where it can neither overflow nor vanish."""
    exact = groups / scales
    return exact.round().clamp_(down, up).sub_(exact).pow_(_ERROR_POWER).sum(2, keepdim=True)


def _round_up(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """So rounding clips nothing, and a tiny scale does not become zero. A group of zeros gets a scale of one."""
    nearest = exact.to(dtype)
    return torch.where(nearest < exact, _next(nearest, 1), nearest).masked_fill_(exact == 0, 1)


def _next(positive: torch.Tensor, direction: int) -> torch.Tensor:
    return (positive.view(torch.int16) + direction).view(positive.dtype)
