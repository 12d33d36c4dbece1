"""`cutlass_backend.dequantize_`, which turns converted layers back into dense ones."""

import torch
from torch import nn

from cutlass_backend.weights import experts, saving
from cutlass_backend.weights.convert import (
    Filter,
    expert_projections,
    install,
    linear_layers,
    refuse_offloaded,
    refuse_scattered_experts,
    sharing_a_weight,
    stored_weight,
)
from cutlass_backend.weights.packed import PackedWeight

# Marks a layer whose values differ from those of any weight that it was tied to before its conversion.
WAS_CONVERTED = "_was_converted"


def dequantize_(model: nn.Module, filter_fn: Filter | None = None) -> None:
    """Makes every quantised or 2:4 layer under `model`, experts included, dense with the same values, in place.

    The new weights are frozen if any other parameter is, or if an adapter wraps them.
    `filter_fn(layer, name)` says whether to convert a layer.
    """
    layers = {name: model.get_submodule(name) for name in linear_layers(model, filter_fn)}
    packed = {name: layer for name, layer in layers.items() if isinstance(stored_weight(layer), PackedWeight)}
    stacks = _converted_projections(model, filter_fn)
    refuse_offloaded(packed | stacks)
    refuse_scattered_experts(model, stacks)
    has_adapters = any(name.endswith("base_layer") for name in packed)
    can_train = not has_adapters and not any(map(_has_frozen_parameters, model.modules()))
    for group in sharing_a_weight(packed):
        with torch.inference_mode(False), torch.no_grad():
            dense = packed[group[0]].weight.to_dense()  # type: ignore[operator]
        install(dense, [packed[name] for name in group], can_train)
    for group in sharing_a_weight(stacks):
        places = [(model.get_submodule(path), leaf) for path, _, leaf in (name.rpartition(".") for name in group)]
        with torch.inference_mode(False):
            weight = nn.Parameter(experts.dense_weight(*places[0]), can_train)
        for name, place in zip(group, places, strict=True):
            experts.detach(*place, weight)
            del stacks[name]  # which frees the packed weight
    for layer in packed.values():
        vars(layer)[WAS_CONVERTED] = True
    if not any(isinstance(stored_weight(module), PackedWeight) for module in model.modules()):
        for module in model.modules():  # so that a pickle of the model opens without this package
            saving.remove_hooks(module)


def _converted_projections(model: nn.Module, filter_fn: Filter | None) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    return {name: modules[name] for name in expert_projections(model, filter_fn) if name in modules}


def _has_frozen_parameters(module: nn.Module) -> bool:
    """A packed weight is always frozen, and does not count."""
    is_packed = isinstance(stored_weight(module), PackedWeight)
    own = module.named_parameters(recurse=False)
    return any(not x.requires_grad for name, x in own if not (is_packed and name.startswith("weight")))
