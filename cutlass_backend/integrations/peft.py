"""Lets peft read a converted layer's weight, as DoRA does, and merge adapters into it."""

import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn

from cutlass_backend.errors import CutlassBackendWarning, UnsupportedError
from cutlass_backend.inductor import compat
from cutlass_backend.weights import convert, naming
from cutlass_backend.weights.dequantize import dequantize_
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import requantize
from cutlass_backend.weights.stacked import StackedLinear

_BEFORE_MERGE = "_packed_weight_before_merge"
_HOOK = compat.Hook(
    "peft",
    "integrations.peft",
    uses=[
        "peft.tuners.tuners_utils:BaseTunerLayer.get_base_layer",
        "peft.tuners.tuners_utils:_maybe_include_all_linear_layers(peft_config, model)",
        "peft.tuners.tuners_utils:check_target_module_exists(config, key)",
        "peft.utils.integrations:dequantize_module_weight(module)",
        "peft.utils.other:AuxiliaryTrainingWrapper(module_to_save)",
    ],
    loss="DoRA, merges and modules_to_save fail on quantised or 2:4 layers",
)


def install(_module: ModuleType) -> None:
    compat.apply(_HOOK, _wrap)


def _wrap() -> None:
    """The wrappers are plain functions, which Dynamo can trace."""
    from peft.tuners import tuners_utils
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.integrations import dequantize_module_weight
    from peft.utils.other import AuxiliaryTrainingWrapper

    @wraps(dequantize_module_weight)
    def dense_weight(module: nn.Module) -> Any:
        return module.weight.to_dense() if isinstance(module, PackedLinear) else dequantize_module_weight(module)

    for name, module in list(sys.modules.items()):  # peft's modules import it by name
        if name.startswith("peft.") and vars(module).get("dequantize_module_weight") is dequantize_module_weight:
            vars(module)["dequantize_module_weight"] = dense_weight
    for tuner in set(_subclasses(BaseTunerLayer)):
        for name in vars(tuner).keys() & {"merge", "unmerge"}:
            setattr(tuner, name, _on_a_dense_weight(vars(tuner)[name]))
    AuxiliaryTrainingWrapper.__init__ = _dequantizing(AuxiliaryTrainingWrapper.__init__)
    tuners_utils._maybe_include_all_linear_layers = _refusing_experts(tuners_utils._maybe_include_all_linear_layers)


def _refusing_experts(resolve_targets: Callable[..., Any]) -> Callable[..., Any]:
    """peft settles its targets before it changes a model. It would take converted experts for a linear layer."""
    from peft.tuners.tuners_utils import check_target_module_exists

    @wraps(resolve_targets)
    def wrapper(peft_config: Any, model: nn.Module) -> Any:
        config = resolve_targets(peft_config, model)
        parameters = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
        for name in [name for name, layer in model.named_modules() if isinstance(layer, StackedLinear)]:
            is_target = getattr(config, "target_modules", None) and check_target_module_exists(config, name)
            if is_target or f".{name}".endswith(parameters):
                with naming(name):
                    raise UnsupportedError(
                        "quantised experts cannot take an adapter; target only other layers, such as "
                        '["q_proj", "v_proj"], or leave the experts dense with filter_fn'
                    )
        return config

    return wrapper


def _dequantizing(initialize: Callable[..., None]) -> Callable[..., None]:
    """`modules_to_save` and `trainable_token_indices` train a module's own values, which must be dense for that."""

    @wraps(initialize)
    def wrapper(self: nn.Module, module_to_save: nn.Module, *args: Any, **kwargs: Any) -> None:
        layers = [layer for layer in module_to_save.modules() if isinstance(layer, PackedLinear)]
        if layers:
            dequantize_(module_to_save)
        for layer in layers:
            layer.weight.requires_grad_(False)  # peft unfreezes its own copy
        initialize(self, module_to_save, *args, **kwargs)

    return wrapper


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
                _replace(layer, _repacked(tuner, dense, packed, bool(before)))
        return result

    return wrapper


def _repacked(tuner: Any, dense: torch.Tensor, packed: PackedWeight, was_merged: bool) -> PackedWeight:
    """Rounding cannot be undone, so the weight from before the first merge waits on the CPU for the last unmerge."""
    original, checksums = vars(tuner).pop(_BEFORE_MERGE, (None, None))
    # Either there has been no merge, or other weights were loaded since.
    if checksums is None or checksums != _checksums(packed):
        original = None if was_merged else packed.to("cpu", copy=True)
    if original is not None and not tuner.merged_adapters:
        return cast(PackedWeight, original.to(packed.device, packed.dtype))
    how = "prunes the merged weights to 2:4 again" if packed.format is None else "requantises the merged weights"
    warnings.warn(  # the text names no layer, so Python shows it once for a whole model
        f"cutlass_backend: merging an adapter {how}, which changes the model's results and can erase a small update. "
        "To keep them, leave the adapter unmerged, or call cutlass_backend.dequantize_(model) first",
        CutlassBackendWarning,
        stacklevel=1,
    )
    merged = requantize(dense.detach(), packed)
    if original is not None:
        vars(tuner)[_BEFORE_MERGE] = original, _checksums(merged)
    return merged


def _checksums(weight: PackedWeight) -> list[int]:
    return [zlib.crc32(part.detach().cpu().view(torch.uint8).numpy().data) for part in weight.parts.values()]


def _replace(layer: PackedLinear, weight: PackedWeight) -> None:
    """In place if it fits, as for a dense layer, since CUDA graphs and tied layers hold the old tensors."""
    own = layer.weight
    if (own.describe(), own.format) == (weight.describe(), weight.format):
        own.copy_(weight)
    else:
        convert.install(weight, [layer])
