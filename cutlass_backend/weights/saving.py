"""Keeps a quantised or 2:4 layer's state dict to plain tensors, which is all that safetensors can hold.

`weight` is the header, as bytes, and `weight.codes` and the like are the parts. They are the layer's own memory, as a
dense weight is, so a loader may fill them in place. A dense layer cannot take the header for its weight, so it refuses
such a state dict even with `strict=False`.
Pickled models name the three hooks, so their names are a stored format.
"""

import warnings
from typing import Any

import torch
from torch import nn

from cutlass_backend.errors import CutlassBackendWarning, FormatError
from cutlass_backend.weights import experts, header, naming
from cutlass_backend.weights.formats import SAVED_PARTS, SCALES_AND_ZEROS, Parts, is_distributed
from cutlass_backend.weights.layer import set_weight
from cutlass_backend.weights.packed import PackedWeight, check_alike


def add_hooks(layer: nn.Module) -> None:
    if split_weight not in layer._state_dict_hooks.values():
        layer.register_state_dict_post_hook(split_weight)
        layer.register_load_state_dict_pre_hook(join_weight)


def remove_hooks(module: nn.Module) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (split_weight, join_weight, check_weights):
                del hooks[key]


def add_model_hook(model: nn.Module) -> None:
    if all(getattr(hook, "hook", None) is not check_weights for hook in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(check_weights)


def split_weight(layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    key = f"{prefix}weight"
    weight = state.get(key)
    if isinstance(weight, PackedWeight) and not isinstance(weight, nn.Parameter):  # tracers pass keep_vars=True
        if weight.transposed:  # a header cannot say so, but a whole weight can
            return
        text, parts = weight.saved()
        with naming(prefix.removesuffix(".")):
            state[key] = weight.headers.tensor(key, text)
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
    """Makes a whole weight of the saved header and parts, for torch to copy or assign. Raises FormatError."""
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
        if state[key].dim() == 1 and names in ([], ["positions"]) and isinstance(layer.weight, PackedWeight):
            # Safetensors saves the parts of a shared weight under one name, and expects the others to be missed.
            # Files of versions 1 and 2 have positions under every name.
            missing.extend(f"{key}.{name}" for name in sorted(layer.weight.packing.to_saved(layer.weight.parts)))
            state[key] = layer.weight
        elif state[key].dim() == 1:
            state[key] = restore(_bytes_of(state[key]), parts)
        if not metadata.get("assign_to_params_buffers"):
            state[key] = _fit(layer.weight, state[key])


def check_weights(model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object) -> None:
    """Torch loads layer by layer. This raises any layer's FormatError before the first one changes.

    `quantize_` leaves a model's routers out, so any that were quantised before saving are converted here.
    """
    scratch, routers, saved_routers = dict(state), experts.routers(model), {}
    for name, layer in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if layer in routers and (saved := _quantized_otherwise(layer, state, name)) is not None:
            saved_routers[layer] = saved
        elif layer is not model and split_weight in layer._state_dict_hooks.values():
            join_weight(layer, scratch, f"{name}.", metadata, False, [])
            scratch.pop(f"{name}.weight", None)
    if saved_routers:
        message = "cutlass_backend: the state dict holds quantised routers, so the model's are quantised too"
        warnings.warn(message, CutlassBackendWarning, stacklevel=1)
    for layer, saved in saved_routers.items():
        with torch.inference_mode(False):
            set_weight(layer, nn.Parameter(saved.to(layer.weight.device, layer.weight.dtype, copy=True), False))
        add_hooks(layer)


def _quantized_otherwise(layer: nn.Module, state: dict[str, Any], name: str) -> PackedWeight | None:
    """The saved weight, if it is quantised, and could take the place of a linear layer's own that is not."""
    if not isinstance(layer, nn.Linear) or getattr(layer.weight, "format", None):
        return None
    saved = state.get(key := f"{name}.weight")
    if saved is not None and f"{key}.codes" in state:
        with naming(name):
            saved = restore(_bytes_of(saved), pop_parts(dict(state), key))
    is_whole = not experts.is_offloaded(layer) and not any(map(is_distributed, layer.parameters()))
    fits = is_whole and isinstance(saved, PackedWeight) and saved.format and saved.shape == layer.weight.shape
    return saved if fits else None


def pop_parts(state: dict[str, Any], key: str) -> Parts:
    names = [name for name in SAVED_PARTS if f"{key}.{name}" in state]
    return {name: state.pop(f"{key}.{name}") for name in names}


def restore(text: str | bytes, parts: Parts, transposed: bool = False) -> PackedWeight:
    """The inverse of a weight's `saved`. Raises FormatError."""
    return PackedWeight(*header.read(text, parts), transposed)


def _bytes_of(saved: torch.Tensor) -> bytes:
    if saved.dtype != torch.uint8 or saved.is_meta:
        raise FormatError(f"the saved weight's header should be torch.uint8, but is {saved.dtype} on {saved.device}")
    return bytes(saved.tolist())


def _fit(own: object, saved: torch.Tensor) -> torch.Tensor:
    """`saved`, ready to be copied into `own`, whose tensors must not move or change dtype: CUDA graphs hold them."""
    check_alike(own, saved)
    if not (isinstance(own, PackedWeight) and isinstance(saved, PackedWeight) and own.format != saved.format):
        return saved
    saved.headers.check()
    cast = {name: _cast(name, x, own.scales.dtype) for name, x in saved.parts.items() if name in SCALES_AND_ZEROS}
    return PackedWeight(saved.parts | cast, saved.packing, saved.dtype, saved.transposed)


def _cast(name: str, part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    cast = part.to(dtype)
    if part.is_meta or torch.equal(cast.to(part.dtype), part):
        return cast
    advice = f"load the state dict with assign=True to keep them in {part.dtype}"
    lost = cast.isinf() & part.isfinite()
    if name == "scales":
        lost |= (cast == 0) & (part != 0)
    if lost.any():
        value = float(part[lost][0])
        raise FormatError(f"its {name} are {dtype}, which cannot hold the saved value {value:.3g}; {advice}")
    # The text names no layer, so Python shows it once for a whole model.
    message = f"cutlass_backend: load_state_dict rounds the saved {name} to the model's {dtype}; {advice}"
    warnings.warn(message, CutlassBackendWarning, stacklevel=1)
    return cast
