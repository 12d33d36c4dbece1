"""Keeps a quantised or 2:4 layer's state dict to plain tensors, which is all that safetensors can hold.

`weight` is the header, as bytes, and `weight.codes` and the like are the parts. A dense layer cannot take the header
for its weight, so it refuses such a state dict even with `strict=False`.
Pickled models name the two hooks, so their names are a stored format.
"""

from typing import Any

import torch
from torch import nn

from cutlass_backend.errors import FormatError
from cutlass_backend.weights import aten_ops, header, two_of_four
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.naming import naming
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.packing import PART_NAMES, SPARSE_PART_NAMES, Extents, Parts, ScaledExtents
from cutlass_backend.weights.scaled import ScaledWeight
from cutlass_backend.weights.sparse import SparseWeight


def add_hooks(layer: nn.Module) -> None:
    if split_weight not in layer._state_dict_hooks.values():
        layer.register_state_dict_post_hook(split_weight)
        layer.register_load_state_dict_pre_hook(join_weight)


def split_weight(layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    key = f"{prefix}weight"
    weight = state.get(key)
    if isinstance(weight, CompressedWeight) and not isinstance(weight, nn.Parameter):  # tracers pass keep_vars=True
        text, parts = weight.saved()
        state[key] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        state.update({f"{key}.{name}": part for name, part in parts.items()})


def join_weight(
    layer: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    _strict: bool,
    missing: list[str],
    *_: object,
) -> None:
    """Raises FormatError. Torch then copies or assigns the weight as it would any other."""
    key = f"{prefix}weight"
    parts = pop_parts(state, key)
    if key not in state and not parts:
        return
    with naming(prefix.removesuffix(".")):
        names = list(parts)
        if key not in state:
            raise FormatError(
                f"the state dict has its weight's {names[0]} without the header, as one shard of several may; "
                "merge the shards, or give their folder to load_quantized"
            )
        if state[key].dim() == 1 and names in ([], ["positions"]) and isinstance(layer.weight, CompressedWeight):
            # Safetensors saves the parts of a shared weight under one name, and expects the others to be missed.
            # Positions are made for each name, so it cannot tell that they are shared.
            missing.extend(f"{key}.{name}" for name in layer.weight.saved()[1] if name not in names)
            state[key] = layer.weight
        elif state[key].dim() == 1:
            state[key] = restore(_bytes_of(state[key]), parts)
        if not metadata.get("assign_to_params_buffers"):
            _make_room(layer.weight, state[key])


def pop_parts(state: dict[str, Any], key: str) -> Parts:
    names = [name for name in (*PART_NAMES, *SPARSE_PART_NAMES) if f"{key}.{name}" in state]
    return {name: state.pop(f"{key}.{name}") for name in names}


def restore(text: str | bytes, parts: Parts, transposed: bool = False) -> CompressedWeight:
    """The inverse of a weight's `saved`. Raises FormatError."""
    parts, packing, dtype = header.read(text, parts)
    if "positions" in parts:
        two_of_four.check_positions(parts["positions"])
    if isinstance(packing, ScaledExtents):
        return ScaledWeight.from_saved(parts, packing, dtype, transposed)
    if isinstance(packing, Extents):
        return SparseWeight.from_saved(parts, packing, transposed)
    return PackedWeight(parts, packing, dtype, transposed)


def _bytes_of(saved: torch.Tensor) -> bytes:
    if saved.dtype != torch.uint8 or saved.is_meta:
        raise FormatError(f"the saved weight's header should be torch.uint8, but is {saved.dtype} on {saved.device}")
    return bytes(saved.tolist())


def _make_room(own: object, saved: torch.Tensor) -> None:
    """Scales keep the dtype that they were saved in, which may differ when the model's dtype does."""
    aten_ops.check_alike(own, saved)
    quantised = PackedWeight, ScaledWeight
    if isinstance(own, quantised) and isinstance(saved, quantised) and own.scales.dtype != saved.scales.dtype:
        with torch.inference_mode(False):
            vars(own).update({name: torch.empty_like(x, device=own.device) for name, x in saved.parts.items()})
