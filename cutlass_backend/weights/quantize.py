"""`cutlass_backend.quantize_`."""

from collections.abc import Callable

import torch
from torch import nn

from cutlass_backend.errors import SpecError, UnsupportedError, WeightError, require_type
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import DType, WeightType
from cutlass_backend.spec.weights import GROUP_SIZES, usual_format
from cutlass_backend.weights.convert import Report, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.packing import row_chunks
from cutlass_backend.weights.rounding import round_to_nearest

_PER_CHANNEL = -1
_OR_FILTER = "or leave it out with filter_fn"


def quantize_(
    model: nn.Module,
    weights: str,
    group_size: int | None = None,
    activations: str | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Report:
    """Rounds the weight of every `nn.Linear` under `model` to "int4", "int8" or "fp8", in place.

    `group_size` is 32, 64 or 128, or -1 for one scale per channel. None means 128 for int4, and -1 otherwise.
    `filter_fn(layer, name)` says whether to convert a linear layer.
    Every layer is checked first, so a WeightError leaves the model unchanged.
    """
    require_type("model", model, nn.Module)
    kind = WeightType(weights)
    if activations is not None:
        raise UnsupportedError(f"activations={activations!r} is not supported yet; pass None to keep them in 16 bits")
    if filter_fn is not None and not callable(filter_fn):
        raise SpecError(f"filter_fn must be a function of a module and its name, not {type(filter_fn).__name__}")
    size = (usual_format(kind, DType.BF16).group_size or _PER_CHANNEL) if group_size is None else group_size

    def check(_name: str, layer: nn.Module) -> None:
        weight = _dense_weight(layer)
        _group_size(size, weight.shape[1])
        _check_finite(weight)

    def pack(_name: str, layer: nn.Module) -> PackedWeight:
        weight = _dense_weight(layer)
        return round_to_nearest(weight.detach(), kind, _group_size(size, weight.shape[1]))

    linears = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    names = [name for name, layer in linears if filter_fn is None or filter_fn(layer, name)]
    report = replace_weights(model, names, pack, check)
    warn_if_mostly_skipped(report)
    return report


def _dense_weight(layer: nn.Module) -> torch.Tensor:
    weight = layer._parameters.get("weight")
    if weight is None:
        raise WeightError(f"its weight is computed, not stored; remove its parametrisation or pruning, {_OR_FILTER}")
    if isinstance(weight, PackedWeight):
        raise WeightError(f"it is already quantised, as {weight.format}; start from dense weights, {_OR_FILTER}")
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        raise WeightError(f"its weight is a {weight.layout} {type(weight).__name__}; make it plain, {_OR_FILTER}")
    if weight.dtype not in TORCH_DTYPES.values():
        raise WeightError(f"its weight is {weight.dtype}; cast it to bf16, fp16 or fp32, {_OR_FILTER}")
    if weight.dim() != 2 or weight.numel() == 0:
        raise WeightError(f"its weight is {list(weight.shape)}; make it a matrix that is not empty, {_OR_FILTER}")
    return weight


def _group_size(size: object, k: int) -> int | None:
    usable = [usable for usable in GROUP_SIZES if k % usable == 0]
    if type(size) is int:
        if size in (_PER_CHANNEL, k):
            return None
        if size in usable:
            return size
    cause = f"does not divide its K of {k}" if type(size) is int and size in GROUP_SIZES else "is not supported"
    choices = ", ".join([*map(str, usable), "-1 (per channel)"])
    raise WeightError(f"group_size={size!r} {cause}; the sizes that would work are {choices}")


def _check_finite(weight: torch.Tensor) -> None:
    if weight.is_meta or all(extreme.isfinite() for extreme in weight.aminmax()):
        return
    for rows in row_chunks(*weight.shape):
        for row, column in (~weight[rows].isfinite()).nonzero()[:1].tolist():
            value = float(weight[rows][row, column])
            raise WeightError(f"its weight is not finite: row {rows.start + row}, column {column} is {value}")
