"""`cutlass_backend.quantize_`."""

import math

import torch
from torch import nn

from cutlass_backend.errors import UnsupportedError, WeightError
from cutlass_backend.spec import DType, WeightType
from cutlass_backend.spec.formats import GROUP_SIZES, usual_format
from cutlass_backend.spec.tags import quoted
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.codes import SCALE_LIMIT
from cutlass_backend.weights.convert import Report, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.packing import ScaledExtents, row_chunks
from cutlass_backend.weights.rounding import round_to_nearest
from cutlass_backend.weights.scaled import ScaledWeight
from cutlass_backend.weights.selection import Filter, check_matrix, linear_layers, plain_weight
from cutlass_backend.weights.sparse import SparseWeight
from cutlass_backend.weights.tokens import activation_type

_PER_CHANNEL = -1
_INTEGER_WEIGHT_LIMIT = 4 * SCALE_LIMIT  # no scale exceeds a seventh of its group's largest weight


def quantize_(
    model: nn.Module,
    weights: str,
    group_size: int | None = None,
    activations: str | None = None,
    filter_fn: Filter | None = None,
) -> Report:
    """Rounds the weight of every `nn.Linear` under `model` to "int4", "int8" or "fp8", in place.

    `group_size` is 32, 64 or 128, or -1 for one scale per channel. None means 128 for int4, and -1 otherwise.
    `activations`, if given, is the weights' own type, "int8" or "fp8". Each token is then rounded to it at run time,
    and the weights have one scale per channel. With "fp8", layers that `sparsify_` converted become FP8 2:4.
    `filter_fn(layer, name)` says whether to convert a linear layer.
    Every layer is checked first, so a WeightError leaves the model unchanged.
    """
    names = linear_layers(model, filter_fn)
    kind = WeightType(weights)
    if activations is not None and activation_type(activations) is not kind:
        raise UnsupportedError(f"activations={quoted(activations)} needs weights of that type, not {quoted(weights)}")
    size = (usual_format(kind, DType.BF16).group_size or _PER_CHANNEL) if group_size is None else group_size

    def weight_of(layer: nn.Module) -> torch.Tensor:
        weight = layer._parameters.get("weight")
        if isinstance(weight, SparseWeight) and activations and kind is WeightType.FP8:
            check_matrix(weight)
            return weight
        return plain_weight(layer)

    def check(_name: str, layer: nn.Module) -> None:
        weight = weight_of(layer)
        if activations and (type(size) is not int or size not in (_PER_CHANNEL, weight.shape[1])):
            raise WeightError(f"quantised activations need one scale per channel, not group_size={quoted(size)}")
        _group_size(size, weight.shape[1])
        _check_range(weight, math.inf if kind is WeightType.FP8 else _INTEGER_WEIGHT_LIMIT)

    def pack(_name: str, layer: nn.Module) -> CompressedWeight:
        weight = weight_of(layer)
        if isinstance(weight, SparseWeight):
            return _to_fp8(weight)
        packed = round_to_nearest(weight.detach(), kind, _group_size(size, weight.shape[1]))
        return ScaledWeight.from_packed(packed, kind) if activations else packed

    report = replace_weights(model, names, pack, check)
    warn_if_mostly_skipped(report)
    return report


def _to_fp8(weight: SparseWeight) -> ScaledWeight:
    b, _ = weight.operands()
    parts = round_to_nearest(b.t(), WeightType.FP8, None).parts | {"positions": weight.positions()}
    return ScaledWeight.from_saved(parts, ScaledExtents(*weight.packing), weight.dtype)


def _group_size(size: object, k: int) -> int | None:
    usable = [usable for usable in GROUP_SIZES if k % usable == 0]
    if type(size) is int:
        if size in (_PER_CHANNEL, k):
            return None
        if size in usable:
            return size
    cause = f"does not divide its K of {k}" if type(size) is int and size in GROUP_SIZES else "is not supported"
    choices = ", ".join([*map(str, usable), "-1 (per channel)"])
    raise WeightError(f"group_size={quoted(size)} {cause}; the sizes that would work are {choices}")


def _check_range(weight: torch.Tensor, limit: float) -> None:
    values = weight.kept if isinstance(weight, SparseWeight) else weight
    if weight.is_meta or all(abs(float(extreme)) < limit for extreme in values.aminmax()):
        return
    weight = weight.to_dense()
    for rows in row_chunks(*weight.shape):
        for row, column in (~(weight[rows].abs() < limit)).nonzero()[:1].tolist():
            value = float(weight[rows][row, column])
            fault = "too large for integer codes, which need it below 2^44" if math.isfinite(value) else "not finite"
            raise WeightError(f"its weight is {fault}: row {rows.start + row}, column {column} is {value}")
