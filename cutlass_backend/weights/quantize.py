"""`cutlass_backend.quantize_`, which rounds each weight to the nearest codes."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.errors import UnsupportedError, WeightError
from cutlass_backend.ops import weight_format
from cutlass_backend.runtime.compressed import CODE_DTYPES, LARGEST_CODES, pack_int4
from cutlass_backend.spec import DType, WeightType
from cutlass_backend.spec.formats import GROUP_SIZES, SCALE_BLOCK, usual_format
from cutlass_backend.spec.tags import quoted
from cutlass_backend.weights.activations import activation_type
from cutlass_backend.weights.codes import SCALE_LIMIT
from cutlass_backend.weights.convert import (
    Filter,
    Report,
    check_matrix,
    expert_projections,
    is_two_of_four,
    layers_to_round,
    plain_weight,
    replace_weights,
    stored_weight,
    warn_if_mostly_skipped,
)
from cutlass_backend.weights.formats import W8A8, BlockScaled, Parts, Quantized, Sparse, row_chunks, write_rows
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.sparsify import compress
from cutlass_backend.weights.stacked import StackedLinear

_PER_CHANNEL = -1
_INTEGER_WEIGHT_LIMIT = 4 * SCALE_LIMIT  # no scale exceeds a seventh of its group's largest weight
_INT4_LOW, _INT4_HIGH = -8, 7
_RANGE_SHARES = (1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87)  # a narrower range has finer steps, but clips
_ERROR_POWER = 4  # squares would clip the outliers, which matter more to a model than their size suggests


def quantize_(
    model: nn.Module,
    weights: str,
    group_size: int | None = None,
    activations: str | None = None,
    filter_fn: Filter | None = None,
) -> Report:
    """Rounds the weight of every `nn.Linear` and of transformers' experts to "int4", "int8" or "fp8", in place.

    `group_size` is 32, 64 or 128, or -1 for one scale per channel. None means 128 for int4, and -1 otherwise.
    `activations`, if given, is the weights' own type, "int8" or "fp8". Each token is then rounded to it at run time,
    and the weights have one scale per channel. With "fp8", layers that `sparsify_` converted become FP8 2:4,
    and `group_size=128` gives a scale to each 128x128 block of a weight and to each 128 values of a token.
    `filter_fn(layer, name)` says whether to convert a linear layer or an experts module. Routers stay dense.
    Every layer is checked first, so a WeightError leaves the model unchanged.
    """
    names = [*layers_to_round(model, filter_fn), *expert_projections(model, filter_fn)]
    report = replace_weights(model, names, *rounding(weights, group_size, activations))
    warn_if_mostly_skipped(report)
    return report


def rounding(
    weights: str, group_size: int | None, activations: str | None
) -> tuple[Callable[[str, nn.Module], PackedWeight], Callable[[str, nn.Module], None]]:
    """For `quantize_`'s arguments, the function that packs a layer's weight, and the check that must come first."""
    kind = WeightType(weights)
    if activations is not None and activation_type(activations) is not kind:
        raise UnsupportedError(f"activations={quoted(activations)} needs weights of that type, not {quoted(weights)}")
    size = (usual_format(kind, DType.BF16).group_size or _PER_CHANNEL) if group_size is None else group_size
    has_blocks = activations is not None and kind is WeightType.FP8 and type(size) is int and size == SCALE_BLOCK

    def weight_of(layer: nn.Module) -> torch.Tensor:
        weight = stored_weight(layer)
        if is_two_of_four(weight) and activations and kind is WeightType.FP8:
            check_matrix(weight)
            return weight
        return plain_weight(layer)

    def check(_name: str, layer: nn.Module) -> None:
        weight = weight_of(layer)
        if has_blocks and not is_two_of_four(weight):
            if weight.shape[1] % SCALE_BLOCK:
                raise WeightError(f"group_size={size} does not divide its K of {weight.shape[1]}; -1 would work")
        elif activations and (type(size) is not int or size not in (_PER_CHANNEL, weight.shape[1])):
            blocks = f"; only fp8 without 2:4 also takes {SCALE_BLOCK}"
            raise WeightError(
                f"quantised activations need one scale per channel, not group_size={quoted(size)}{blocks}"
            )
        _group_size(size, layer, weight.shape[1])
        _check_range(weight, math.inf if kind is WeightType.FP8 else _INTEGER_WEIGHT_LIMIT)

    def pack(_name: str, layer: nn.Module) -> PackedWeight:
        weight = weight_of(layer)
        if is_two_of_four(weight):
            return _to_fp8(weight)
        if has_blocks:
            return round_blocks(weight.detach())
        packed = round_to_nearest(weight.detach(), kind, _group_size(size, layer, weight.shape[1]))
        return packed.with_activations(kind if activations else None)

    return pack, check


def requantize(dense: torch.Tensor, like: PackedWeight) -> PackedWeight:
    """A dense weight, rounded or pruned to another's kind of format. Raises WeightError."""
    weights = like.format
    _check_range(dense, _INTEGER_WEIGHT_LIMIT if weights and weights.dtype is not WeightType.FP8 else math.inf)
    if "metadata" in like.parts:
        pruned = compress(dense, prune=True)
        return _to_fp8(pruned) if weights else pruned
    if isinstance(like.packing, BlockScaled):
        return round_blocks(dense)
    assert weights
    # An imported weight's last group may be short. Smaller groups that divide K are at least as exact.
    size = weights.group_size and math.gcd(weights.group_size, dense.shape[1])
    packed = round_to_nearest(dense, weights.dtype, size if size and size >= min(GROUP_SIZES) else None)
    return packed.with_activations(like.activations)


def _to_fp8(weight: PackedWeight) -> PackedWeight:
    (b, _), n, k = weight.operands(), *weight.shape
    saved = round_to_nearest(b.t(), WeightType.FP8, None).parts | {"positions": Sparse(n, k).positions(weight.parts)}
    return PackedWeight(W8A8(n, k).from_saved(saved), W8A8(n, k), weight.dtype)


def _group_size(size: object, layer: nn.Module, k: int) -> int | None:
    """Experts are often of an odd width, such as 704, so their last group may be short."""
    usable = [usable for usable in GROUP_SIZES if k % usable == 0 or isinstance(layer, StackedLinear)]
    if type(size) is int:
        if size in (_PER_CHANNEL, k):
            return None
        if size in usable:
            return size
    cause = f"does not divide its K of {k}" if type(size) is int and size in GROUP_SIZES else "is not supported"
    choices = ", ".join([*map(str, usable), "-1 (per channel)"])
    raise WeightError(f"group_size={quoted(size)} {cause}; the sizes that would work are {choices}")


def _check_range(weight: torch.Tensor, limit: float) -> None:
    values = weight.parts["kept"] if is_two_of_four(weight) else weight
    if weight.is_meta or all(abs(float(extreme)) < limit for extreme in values.aminmax()):
        return
    weight = weight.to_dense()
    for rows in row_chunks(*weight.shape):
        for row, column in (~(weight[rows].abs() < limit)).nonzero()[:1].tolist():
            value = float(weight[rows][row, column])
            fault = "too large for integer codes, which need it below 2^44" if math.isfinite(value) else "not finite"
            raise WeightError(f"its weight is {fault}: row {rows.start + row}, column {column} is {value}")


def round_to_nearest(weight: torch.Tensor, kind: WeightType, group_size: int | None) -> PackedWeight:
    """Quantises a finite weight. Scales are rounded first, so their error is free."""
    n, k = weight.shape
    scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    packing, is_int4 = Quantized(n, k, group_size), kind is WeightType.INT4
    weights = weight_format(CODE_DTYPES[kind], scale_dtype, is_int4, False, group_size)
    parts = packing.allocate(weights, weight.device)
    for rows in [] if weight.is_meta else row_chunks(n, k):
        values = weight[rows].float()
        if padding := -k % (group_size or k):  # zero is exact in any group, so it changes no scale
            values = functional.pad(values, (0, padding))
        groups = values.unflatten(1, (-1, group_size or k))
        codes, by_group = _asymmetric(groups, scale_dtype) if is_int4 else _symmetric(groups, scale_dtype, kind)
        write_rows(parts, rows.start, pack_int4(codes[:, :k]) if is_int4 else codes[:, :k], by_group)
    return PackedWeight(parts, packing, weight.dtype)


def round_blocks(weight: torch.Tensor) -> PackedWeight:
    """Quantises a finite weight to FP8, with a scale for each 128x128 block."""
    (n, k), largest = weight.shape, LARGEST_CODES[torch.float8_e4m3fn]
    packing = BlockScaled(n, k)
    parts = packing.allocate(weight.device)
    block_rows, depth = parts["scales"].shape
    for chunk in [] if weight.is_meta else row_chunks(block_rows, SCALE_BLOCK * k):
        rows = slice(chunk.start * SCALE_BLOCK, chunk.stop * SCALE_BLOCK)
        height = len(values := weight[rows].float())
        blocks = functional.pad(values, (0, -k % SCALE_BLOCK, 0, -height % SCALE_BLOCK))
        blocks = blocks.reshape(-1, SCALE_BLOCK, depth, SCALE_BLOCK)
        scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
        codes = (blocks / scales).clamp_(-largest, largest).reshape(-1, depth * SCALE_BLOCK)
        parts["codes"][rows, :k] = codes[:height, :k].to(torch.float8_e4m3fn)
        parts["scales"][chunk] = scales[:, 0, :, 0]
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
    return codes.flatten(1).to(torch.int8), {"scales": scales.squeeze(2), "points": points.squeeze(2)}


def _error(groups: torch.Tensor, scales: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Each group's rounding error, in units of its scale, where it can neither overflow nor vanish."""
    exact = groups / scales
    return exact.round().clamp_(down, up).sub_(exact).pow_(_ERROR_POWER).sum(2, keepdim=True)


def _round_up(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds scales up, so that nothing clips and none becomes zero. A group of zeros gets a scale of one."""
    nearest = exact.to(dtype)
    return torch.where(nearest < exact, _next(nearest, 1), nearest).masked_fill_(exact == 0, 1)


def _next(positive: torch.Tensor, direction: int) -> torch.Tensor:
    return (positive.view(torch.int16) + direction).view(positive.dtype)
