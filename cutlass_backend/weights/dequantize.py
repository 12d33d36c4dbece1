"""`cutlass_backend.dequantize_`, which turns converted layers back into dense ones."""

import torch
from torch import nn

from cutlass_backend.weights import saving
from cutlass_backend.weights.convert import Filter, linear_layers, sharing_a_weight, stored_weight
from cutlass_backend.weights.packed import PackedWeight


def dequantize_(model: nn.Module, filter_fn: Filter | None = None) -> None:
    """Makes every quantised or 2:4 layer under `model` a plain `nn.Linear` with the same values, in place.

    The new weights can be trained. `filter_fn(layer, name)` says whether to convert a layer.
    """
    layers = {name: model.get_submodule(name) for name in linear_layers(model, filter_fn)}
    packed = {name: layer for name, layer in layers.items() if isinstance(stored_weight(layer), PackedWeight)}
    for group in sharing_a_weight(packed):
        with torch.inference_mode(False):
            dense = nn.Parameter(packed[group[0]].weight.to_dense())  # type: ignore[operator]
        for name in group:
            packed[name].weight = dense
            saving.remove_hooks(packed[name])
