"""Every patch of transformers' `PreTrainedModel`. Each leaves a model that has no converted layer as it was.

They look at the layers on every call, since `quantize_` and `dequantize_` may have been given only a part of the model.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from cutlass_backend.errors import FormatError, UnsupportedError
from cutlass_backend.integrations.transformers.config import QUANT_METHOD, CutlassConfig
from cutlass_backend.integrations.transformers.quantizer import CutlassQuantizer
from cutlass_backend.integrations.transformers.resize import resize_head
from cutlass_backend.integrations.transformers.stored import linear_layers
from cutlass_backend.weights.convert import install, is_torchao
from cutlass_backend.weights.dequantize import WAS_CONVERTED
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.stacked import StackedLinear

Method = Callable[..., Any]


def load_pretrained_model(original: Method, _: object, args: Any, kwargs: Any) -> Any:
    given = _arguments(original, args, kwargs)
    load_config = given["load_config"]
    quantizer = load_config.hf_quantizer
    loader = quantizer.loader if isinstance(quantizer, CutlassQuantizer) else None
    if loader:
        info, offloaded = loader.load(original, given["state_dict"], given["checkpoint_files"], load_config)
    else:
        info, offloaded = original(*args, **kwargs)
    # transformers would go on to advise ignore_mismatched_sizes, which gives those layers random weights.
    parts = [key for key in info.unexpected_keys if key.endswith((".weight.codes", ".weight.values"))]
    if parts and (not loader or loader.quantizes_on_load):
        raise FormatError(
            f"{load_config.pretrained_model_name_or_path or 'the state dict'} holds weights that cutlass_backend "
            f"converted, such as {min(parts)}, but its config does not say so; load it with "
            "cutlass_backend.load_quantized, after which save_pretrained writes a folder that from_pretrained reads"
        )
    return info, offloaded


def finalize_model_loading(original: Method, _: object, args: Any, kwargs: Any) -> Any:
    info = original(*args, **kwargs)
    quantizer = _arguments(original, args, kwargs)["load_config"].hf_quantizer
    if isinstance(quantizer, CutlassQuantizer) and quantizer.loader:
        quantizer.loader.install()
        quantizer.loader = None
    return info


def save_pretrained(original: Method, model: Any, args: Any, kwargs: Any) -> Any:
    for layer in linear_layers(model).values():  # one that was given a packed weight, or unpickled, may hold it whole
        if isinstance(weight := layer._parameters.get("weight"), PackedWeight) and not weight.transposed:
            install(weight, [layer])
    layers = _packed_layers(model)
    if not _is_converted_by_us(model, layers):
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    has_experts = any(isinstance(layer, StackedLinear) for layer in layers.values())
    if has_experts and call.arguments.get("save_original_format"):
        raise UnsupportedError(
            "quantised experts cannot be saved with save_original_format=True; leave that option out"
        )
    if layers and "save_original_format" not in call.arguments:
        call.arguments["save_original_format"] = not has_experts and not _would_merge(model, layers)
    if offloaded := _offloaded_state(layers):
        state = call.arguments.get("state_dict") or model.state_dict()
        call.arguments["state_dict"] = {key: offloaded.get(key, x) if x.is_meta else x for key, x in state.items()}
    # With a quantiser, transformers ignores a state dict that it is given, and torchao's would rewrite ours.
    with (
        _replacing(model, "hf_quantizer", None),
        _replacing(model.config, "quantization_config", CutlassConfig.describing(model) if layers else None),
    ):
        return original(*call.args, **call.kwargs)


def dequantize(original: Method, model: Any, args: Any, kwargs: Any) -> Any:
    layers = _packed_layers(model)
    if layers and _is_converted_by_us(model, layers):
        return CutlassQuantizer(CutlassConfig(None)).dequantize(model, *args, **kwargs)
    return original(*args, **kwargs)


def cast(original: Method, model: Any, args: Any, kwargs: Any) -> Any:
    """transformers refuses `half` and `float` for any quantised model, but a cast costs our weights nothing."""
    if not isinstance(getattr(model, "hf_quantizer", None), CutlassQuantizer):
        return original(*args, **kwargs)
    with _replacing(model, "is_quantized", None):
        return original(*args, **kwargs)


def get_expanded_tied_weights_keys(original: Method, model: Any, args: Any, kwargs: Any) -> Any:
    """`tie_weights` would replace a head that is or was converted by the dense embedding."""
    layers = _packed_layers(model)
    changed = {
        f"{name}.weight" for name, x in linear_layers(model).items() if name in layers or WAS_CONVERTED in vars(x)
    }
    if not changed:
        return original(*args, **kwargs)
    # The model's patterns are matched against the names of its parameters, and "weight" would match "weight_codes".
    packed = {f"{name}.weight": layer.weight for name, layer in layers.items()}
    parts = {f"{key}_{part}" for key, weight in packed.items() for part in weight.parts}
    whole = {name: x for name, x in model.named_parameters(remove_duplicate=False) if name not in parts} | packed
    with _replacing(model, "named_parameters", lambda **_: whole.items()):
        tied = original(*args, **kwargs)
    return {target: source for target, source in tied.items() if not changed & {target, source}}


def get_resized_lm_head(original: Method, model: Any, args: Any, kwargs: Any) -> Any:
    given = _arguments(original, args, kwargs)
    head = given.pop("old_lm_head")
    if not isinstance(head, PackedLinear) or given.get("new_num_tokens") in (None, head.weight.shape[0]):
        return original(*args, **kwargs)
    return resize_head(model, head, lambda dense: original(dense, **given))


def num_parameters(original: Method, model: Any, args: Any, kwargs: Any) -> Any:
    """Counts a packed weight as the matrix that it stands for."""
    count, layers = original(*args, **kwargs), _packed_layers(model)
    if not layers or _arguments(original, args, kwargs).get("only_trainable"):
        return count
    weights = {id(weight): weight for weight in [layer.weight for layer in layers.values()]}
    return count + sum(x.numel() - sum(part.numel() for part in x.parts.values()) for x in weights.values())


def _arguments(method: Method, args: Any, kwargs: Any) -> dict[str, Any]:
    return inspect.signature(method).bind(*args, **kwargs).arguments


def _packed_layers(model: nn.Module) -> dict[str, PackedLinear]:
    return {name: layer for name, layer in linear_layers(model).items() if isinstance(layer, PackedLinear)}


def _is_converted_by_us(model: Any, layers: dict[str, PackedLinear]) -> bool:
    """False if the model has nothing to do with us, or still has weights that another library quantised."""
    quantizer = getattr(model, "hf_quantizer", None)
    config = getattr(model.config, "quantization_config", None)
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    if method == "torchao":  # which `repack_` converts
        return not any(map(is_torchao, model.parameters()))
    return method == QUANT_METHOD or (quantizer is None and bool(layers))


def _would_merge(model: Any, layers: dict[str, PackedLinear]) -> bool:
    """Whether saving in the original format would merge, split or permute a packed weight's parts."""
    transforms = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    inverses = [transform.reverse_transform() for transform in transforms if isinstance(transform, WeightConverter)]
    return any(inverse.rename_source_key(f"{name}.weight")[1] for inverse in inverses for name in layers)


def _offloaded_state(layers: dict[str, PackedLinear]) -> dict[str, Tensor]:
    """transformers reads offloaded tensors back by the names of parameters, which are not the keys of our parts."""
    state: dict[str, Tensor] = {}
    for name, layer in layers.items():
        if hasattr(layer, "_hf_hook") and layer.weight.is_meta:
            from accelerate.utils import align_module_device

            with align_module_device(layer, "cpu"):
                state |= layer.state_dict(prefix=f"{name}.")
    return state


@contextmanager
def _replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute that value for a while, or removes it if the value is None."""
    state = vars(owner)
    before = {name: state.pop(name)} if name in state else {}
    if value is not None:
        state[name] = value
    try:
        yield
    finally:
        state.pop(name, None)
        state.update(before)
