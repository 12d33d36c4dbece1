"""Lets peft read a converted layer's weight, as DoRA does, and merge adapters into it."""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import nn

from cutlass_backend.errors import CutlassBackendWarning, UnsupportedError
from cutlass_backend.weights import convert
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import requantize

_BEFORE_MERGE = "_packed_weight_before_merge"


def install(_module: ModuleType) -> None:
    """The wrappers are plain functions, which Dynamo can trace."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.integrations import dequantize_module_weight

    @wraps(dequantize_module_weight)
    def dense_weight(module: nn.Module) -> Any:
        return module.weight.to_dense() if isinstance(module, PackedLinear) else dequantize_module_weight(module)

    for name, module in list(sys.modules.items()):  # peft's modules import it by name
        if name.startswith("peft.") and vars(module).get("dequantize_module_weight") is dequantize_module_weight:
            vars(module)["dequantize_module_weight"] = dense_weight
    for tuner in set(_subclasses(BaseTunerLayer)):
        for name in vars(tuner).keys() & {"merge", "unmerge"}:
            setattr(tuner, name, _on_a_dense_weight(vars(tuner)[name]))


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _on_a_dense_weight(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a tuner's `merge` or `unmerge` with the base layer dense, and then packs that again."""

    @wraps(method)
    def wrapper(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        layer = tuner.get_base_layer()
        if not isinstance(layer, PackedLinear):
            return method(tuner, *args, **kwargs)
        if convert.is_sharded(layer):
            raise UnsupportedError("an adapter cannot be merged into a sharded layer; merge it in a single process")
        packed, before = layer.weight, list(tuner.merged_adapters)
        with torch.inference_mode(False), torch.no_grad():
            layer.weight = dense = nn.Parameter(packed.to_dense(), requires_grad=False)  # type: ignore[misc, assignment]
            try:
                result = method(tuner, *args, **kwargs)
                dense = layer.get_parameter("weight")
            finally:
                convert.install(packed, [layer])
            if tuner.merged_adapters != before:
                _replace(layer, _repacked(tuner, dense, packed))
        return result

    return wrapper


def _repacked(tuner: Any, dense: torch.Tensor, packed: PackedWeight) -> PackedWeight:
    """Rounding cannot be undone, so the weight from before the first merge waits on the CPU for the last unmerge."""
    if not tuner.merged_adapters and _BEFORE_MERGE in vars(tuner):
        original: PackedWeight = vars(tuner).pop(_BEFORE_MERGE).to(packed.device, packed.dtype)
        return original
    how = "prunes the merged weights to 2:4 again" if packed.format is None else "requantises the merged weights"
    warnings.warn(  # the text names no layer, so Python shows it once for a whole model
        f"cutlass_backend: merging an adapter {how}, which changes the model's results and can erase a small update. "
        "To keep them, leave the adapter unmerged, or call cutlass_backend.dequantize_(model) first",
        CutlassBackendWarning,
        stacklevel=1,
    )
    if _BEFORE_MERGE not in vars(tuner):
        vars(tuner)[_BEFORE_MERGE] = packed.to("cpu", copy=True)
    return requantize(dense.detach(), packed)


def _replace(layer: PackedLinear, weight: PackedWeight) -> None:
    """In place if it fits, as for a dense layer, since CUDA graphs and tied layers hold the old tensors."""
    own = layer.weight
    if (own.describe(), own.format) == (weight.describe(), weight.format):
        own.copy_(weight)
    else:
        convert.install(weight, [layer])
