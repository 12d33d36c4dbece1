"""`cutlass_backend.load_quantized`."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from cutlass_backend.errors import FormatError, SpecError
from cutlass_backend.ops import FLOAT_DTYPES
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import DType
from cutlass_backend.spec.tags import as_path, quoted, word
from cutlass_backend.weights import naming, saving
from cutlass_backend.weights.activations import activation_type
from cutlass_backend.weights.convert import install
from cutlass_backend.weights.importers import files
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.files import map_tensors, refuse_adapter
from cutlass_backend.weights.importers.formats import find_format, has_markers
from cutlass_backend.weights.importers.layer import Format, StoredLayer, warn_not_quantized
from cutlass_backend.weights.packed import PackedWeight


def load_quantized(
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    activations: str | None = None,
) -> nn.Module:
    """The transformers model in a GPTQ, AWQ, AutoRound, compressed-tensors or FP8 checkpoint, repacked.

    A model that was saved after `quantize_` or `sparsify_` loads too.

    `dtype` is that of the activations and the unquantised tensors, and is the checkpoint's by default. Scales keep
    their own. `activations` works as in `quantize_`, for every quantised layer.
    Raises FormatError, UnsupportedError or WeightError.
    """
    dtype = None if dtype is None else _activation_dtype(dtype)
    device = _one_device(device)
    rounded_to = None if activations is None else activation_type(activations)
    path = as_path(folder)
    if not os.path.isdir(path):
        raise FormatError(f"{path} is not a folder; huggingface_hub.snapshot_download gives one for a model's name")
    refuse_adapter(path)
    config = Fields.read(path / "config.json")
    tensors = map_tensors(path)
    # Our own weights describe themselves, and any settings beside them are left from an earlier checkpoint.
    only_ours = files.has_headers(tensors) and not has_markers(tensors)
    stored_as = None if only_ours else find_format(path, config, tensors)
    activation_parts = stored_as.activation_parts if stored_as else ()

    from cutlass_backend.weights.importers.skeleton import Skeleton  # transformers is optional, and slow to import

    skeleton = Skeleton(path, config)
    ours = skeleton.take_packed(tensors) if files.has_headers(tensors) else {}
    unread = {
        key: tensor
        for key, tensor in tensors.items()
        if not skeleton.ignores(key) and (key.rpartition(".")[2] not in activation_parts or skeleton.has(key))
    }
    dtype = dtype or skeleton.dtype or _commonest_dtype(unread)

    weights: dict[str, PackedWeight] = {}
    stand_ins: dict[str, torch.Tensor] = {}
    for name in files.saved_layers(ours):
        with naming(name):
            layer = StoredLayer(name, name, skeleton.linear(name), ours, device)
            weights[name] = files.read_saved(layer, skeleton.dtype_of(name, dtype)).with_activations(rounded_to)
        stand_ins[f"{name}.weight"] = _stand_in(weights[name])
    if stored_as:
        for stored_name in _quantized_layers(path, unread, stored_as):
            with naming(stored_name):
                name, linear = skeleton.find_linear(stored_name)
                layer = StoredLayer(stored_name, name, linear, unread, device)
                weights[name] = stored_as.read(layer).pack(skeleton.dtype_of(name, dtype)).with_activations(rounded_to)
                if layer.peek("weight") is not None:
                    raise FormatError("it has both a quantised weight and a dense one")
            stand_ins[f"{stored_name}.weight"] = _stand_in(weights[name])

    model = skeleton.fill(_dense_tensors(unread | ours) | stand_ins, dtype)
    for name, weight in weights.items():
        install(weight, [model.get_submodule(name)])
    saving.add_model_hook(model)
    if activation_parts and not rounded_to:
        warn_not_quantized(str(path))
    return model.to(device)


def _activation_dtype(dtype: torch.dtype | str) -> torch.dtype:
    with suppress(SpecError):
        return torch.float64 if word(dtype) in ("float64", "fp64") else TORCH_DTYPES[DType(dtype)]
    raise SpecError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {quoted(dtype)}")


def _one_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise SpecError(
            f'device must be one device for the whole model, such as "cuda", not {quoted(device)}'
        ) from None


def _quantized_layers(folder: Path, tensors: dict[str, torch.Tensor], stored_as: Format) -> list[str]:
    names = {name for name, _, part in (key.rpartition(".") for key in tensors) if part in stored_as.markers}
    if not names:
        raise FormatError(f"{folder} has no {' or '.join(stored_as.markers)} tensor, which its config calls for")
    return sorted(names)


def _stand_in(weight: PackedWeight) -> torch.Tensor:
    """One value with the weight's shape satisfies transformers, and takes no memory."""
    return torch.zeros((), dtype=weight.dtype, device="cpu").expand(weight.shape)


def _dense_tensors(unread: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies, so that the model outlives its files. transformers would cast stray codes, and use them unscaled."""
    for key, tensor in unread.items():
        is_integer_weight = key.endswith(".weight") and not tensor.is_floating_point()
        if is_integer_weight or (tensor.dtype.itemsize == 1 and tensor.dtype.is_signed):
            raise FormatError(f"{key} is stored as {tensor.dtype}, but is not a linear layer's weight with a scale")
    return {key: tensor.clone() for key, tensor in unread.items()}


def _commonest_dtype(tensors: dict[str, torch.Tensor]) -> torch.dtype:
    return max(FLOAT_DTYPES, key=lambda dtype: sum(x.numel() for x in tensors.values() if x.dtype == dtype))
