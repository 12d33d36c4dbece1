"""`cutlass_backend.dequantize_`, which turns converted layers back into dense ones."""

import torch
from torch import nn

from cutlass_backend.weights import saving
from cutlass_backend.weights.convert import (
    Filter,
    install,
    linear_layers,
    refuse_offloaded,
    sharing_a_weight,
    stored_weight,
)
from cutlass_backend.weights.packed import PackedWeight

# Marks a layer whose values differ from those of any weight that it was tied to before its conversion.
WAS_CONVERTED = "_was_converted"


def dequantize_(model: nn.Module, filter_fn: Filter | None = None) -> None:
    """Makes every quantised or 2:4 layer under `model` a plain `nn.Linear` with the same values, in place.

    The new weights are frozen if any other parameter is, or if an adapter wraps them.
    `filter_fn(layer, name)` says whether to convert a layer.
    """
    layers = {name: model.get_submodule(name) for name in linear_layers(model, filter_fn)}
    packed = {name: layer for name, layer in layers.items() if isinstance(stored_weight(layer), PackedWeight)}
    refuse_offloaded(packed)
    has_adapters = any(name.endswith("base_layer") for name in packed)
    can_train = not has_adapters and not any(map(_has_frozen_parameters, model.modules()))
    for group in sharing_a_weight(packed):
        with torch.inference_mode(False), torch.no_grad():
            dense = packed[group[0]].weight.to_dense()  # type: ignore[operator]
        install(dense, [packed[name] for name in group], can_train)
    for layer in packed.values():
        vars(layer)[WAS_CONVERTED] = True
    if not any(isinstance(stored_weight(module), PackedWeight) for module in model.modules()):
        for module in model.modules():  # so that a pickle of the model opens without this package
            saving.remove_hooks(module)


def _has_frozen_parameters(module: nn.Module) -> bool:
    """A packed weight is always frozen, and does not count."""
    is_packed = isinstance(stored_weight(module), PackedWeight)
    own = module.named_parameters(recurse=False)
    return any(not x.requires_grad for name, x in own if not (is_packed and name.startswith("weight")))
