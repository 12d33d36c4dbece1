"""`cutlass_backend.load_quantized`."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from cutlass_backend.errors import FormatError, SpecError, UnsupportedError
from cutlass_backend.ops import FLOAT_DTYPES
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import DType, WeightType
from cutlass_backend.spec.formats import SCALE_BLOCK
from cutlass_backend.spec.tags import as_path, quoted, word
from cutlass_backend.weights import naming
from cutlass_backend.weights.activations import activation_type
from cutlass_backend.weights.importers import files
from cutlass_backend.weights.importers.experts import stack_experts
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.files import map_tensors, refuse_adapter
from cutlass_backend.weights.importers.formats import find_format, has_markers
from cutlass_backend.weights.importers.layer import Format, StoredLayer, warn_not_quantized
from cutlass_backend.weights.packed import PackedWeight

if TYPE_CHECKING:
    from cutlass_backend.integrations.transformers.skeleton import Expert

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
_MODEL_OPTIONS = (
    *("device_map", "max_memory", "offload_folder", "offload_buffers"),
    *("attn_implementation", "experts_implementation", "distributed_config"),
)


def load_quantized(
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    activations: str | None = None,
    subfolder: str = "",
    **options: Any,
) -> nn.Module:
    """The transformers model in a GPTQ, AWQ, AutoRound, compressed-tensors or FP8 checkpoint, repacked.

    `folder` may be the name of a model on the Hub. One that was saved after `quantize_` or `sparsify_` loads too.

    `dtype` is that of the activations and the unquantised tensors, and is the checkpoint's by default. Scales keep
    their own. `activations` works as in `quantize_`, for every quantised layer. `options` are those of
    `from_pretrained` for downloading, such as `revision`, for placing, such as `device_map`, and `attn_implementation`.
    Raises FormatError, UnsupportedError or WeightError.
    """
    if unknown := options.keys() - {*_HUB_OPTIONS, *_MODEL_OPTIONS}:
        known = ", ".join((*_HUB_OPTIONS, *_MODEL_OPTIONS))
        raise SpecError(f"load_quantized does not take {min(unknown)}; of from_pretrained's options it takes {known}")
    has_device_map = options.get("device_map") is not None
    if has_device_map and device is not None:
        raise SpecError("give either device or device_map, not both")
    dtype = None if dtype in (None, "auto") else _activation_dtype(dtype)
    device = _one_device("cpu" if has_device_map else device)
    rounded_to = None if activations is None else activation_type(activations)
    path = _find_folder(folder, subfolder, {name: options.pop(name) for name in _HUB_OPTIONS if name in options})
    refuse_adapter(path)
    config = Fields.read(path / "config.json")
    tensors = map_tensors(path)
    # Our own weights describe themselves, and any settings beside them are left from an earlier checkpoint.
    only_ours = files.has_headers(tensors) and not has_markers(tensors)
    stored_as = None if only_ours else find_format(path, config, tensors)
    activation_parts = stored_as.activation_parts if stored_as else ()

    # transformers is optional, and slow to import.
    from cutlass_backend.integrations.transformers.quantizer import RepackedConfig
    from cutlass_backend.integrations.transformers.skeleton import Skeleton

    skeleton = Skeleton(path, config)
    weights = skeleton.names.take_weights(tensors) if files.has_headers(tensors) else {}
    unread = {
        key: tensor
        for key, tensor in tensors.items()
        if not skeleton.ignores(key) and (key.rpartition(".")[2] not in activation_parts or skeleton.has(key))
    }
    dtype = dtype or skeleton.dtype or _commonest_dtype(unread)

    def read(stored_name: str, name: str, linear: nn.Linear) -> PackedWeight:
        assert stored_as
        with naming(stored_name):
            layer = StoredLayer(stored_name, name, linear, unread, device)
            weight = stored_as.read(layer).pack(dtype)
            if layer.peek("weight") is not None:
                raise FormatError("it has both a quantised weight and a dense one")
            return weight

    projections: dict[str, dict[str, Expert]] = {}
    for stored_name in _quantized_layers(path, unread, stored_as) if stored_as else ():
        with naming(stored_name):
            if expert := skeleton.find_expert(stored_name):
                projections.setdefault(expert.key, {})[stored_name] = expert
                continue
            name, linear = skeleton.find_linear(stored_name)
        weights[name] = read(stored_name, name, linear)
    for name, pieces in projections.items():
        weights[name] = _stacked(name, pieces, read, rounded_to)
    for name in weights:
        with naming(name):
            weights[name] = weights[name].with_activations(rounded_to)
    _refuse_stray_codes(unread)

    by_key = {skeleton.names.key_of(name): weights.pop(name) for name in list(weights)}
    model = skeleton.fill(unread, RepackedConfig(by_key, device), dtype, **options)
    if activation_parts and not rounded_to:
        warn_not_quantized(str(path))
    return model if has_device_map else model.to(device)


def _stacked(
    name: str, pieces: dict[str, Expert], read: Callable[..., PackedWeight], rounded_to: WeightType | None
) -> PackedWeight:
    """A projection of experts, from its stored layers. Raises UnsupportedError."""
    in_order = sorted(pieces, key=lambda stored_name: pieces[stored_name].place)
    first = pieces[in_order[0]]
    if [pieces[stored_name].place for stored_name in in_order] != list(range(count := first.experts * first.pieces)):
        with naming(name):
            raise UnsupportedError(f"{len(pieces)} of its {count} layers are quantised, and it must be all or none")
    weights = {stored_name: read(stored_name, stored_name, first.linear) for stored_name in in_order}
    with naming(name):
        weight, n = stack_experts(weights, first.experts), first.linear.out_features
        if (
            rounded_to is WeightType.FP8
            and weight.format
            and weight.format.group_size == SCALE_BLOCK
            and n % SCALE_BLOCK
        ):
            raise UnsupportedError(
                f"with activations='fp8', an expert needs whole blocks of {SCALE_BLOCK} rows, not {n}"
            )
        return weight


def _find_folder(name: str | os.PathLike[str], subfolder: str, hub_options: dict[str, Any]) -> Path:
    """A folder of that name, or else the Hub's cache, into which it downloads only the files that are read."""
    if os.path.isdir(path := as_path(name)):
        return path / subfolder
    if not isinstance(name, str):
        raise FormatError(f"{path} is not a folder")
    import huggingface_hub

    inside = glob.escape(PurePosixPath(subfolder, "_").as_posix()).removesuffix("_")
    allowed, ignored = [f"{inside}*.json", f"{inside}*.safetensors"], [f"{inside}*/*"]
    try:
        cache = huggingface_hub.snapshot_download(name, allow_patterns=allowed, ignore_patterns=ignored, **hub_options)
    except (OSError, ValueError) as error:
        raise FormatError(f"{path} is not a folder, and cannot be had from the Hub: {error}") from error
    return Path(cache, subfolder)


def _activation_dtype(dtype: torch.dtype | str) -> torch.dtype:
    with suppress(SpecError):
        return torch.float64 if word(dtype) in ("float64", "fp64") else TORCH_DTYPES[DType(dtype)]
    raise SpecError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {quoted(dtype)}")


def _one_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise SpecError(
            f'device must be one device, such as "cuda", not {quoted(device)}; device_map takes several'
        ) from None


def _quantized_layers(folder: Path, tensors: dict[str, torch.Tensor], stored_as: Format) -> list[str]:
    names = {name for name, _, part in (key.rpartition(".") for key in tensors) if part in stored_as.markers}
    if not names:
        raise FormatError(f"{folder} has no {' or '.join(stored_as.markers)} tensor, which its config calls for")
    return sorted(names)


def _refuse_stray_codes(unread: dict[str, torch.Tensor]) -> None:
    """transformers would cast them, and use them unscaled."""
    for key, tensor in unread.items():
        is_integer_weight = key.endswith(".weight") and not tensor.is_floating_point()
        if is_integer_weight or (tensor.dtype.itemsize == 1 and tensor.dtype.is_signed):
            raise FormatError(f"{key} is stored as {tensor.dtype}, but is not a linear layer's weight with a scale")


def _commonest_dtype(tensors: dict[str, torch.Tensor]) -> torch.dtype:
    return max(FLOAT_DTYPES, key=lambda dtype: sum(x.numel() for x in tensors.values() if x.dtype == dtype))
