"""Which format a checkpoint folder is in."""

from collections.abc import Callable
from pathlib import Path

import torch

from cutlass_backend.errors import FormatError, UnsupportedError
from cutlass_backend.weights.importers import gptq_awq
from cutlass_backend.weights.importers.compressed_tensors import CompressedTensors
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.fp8 import Fp8
from cutlass_backend.weights.importers.gptq_awq import Awq, Gptq
from cutlass_backend.weights.importers.layer import Format

_FORMATS: dict[str, Callable[[Fields], Format]] = {
    "gptq": Gptq.from_config,
    "awq": Awq.from_config,
    "auto-round": gptq_awq.auto_round,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8.from_config,
    "fbgemm_fp8": Fp8.from_fbgemm,
    "modelopt": Fp8.from_modelopt,
}
_MARKERS = {*Gptq.markers, *Awq.markers, *CompressedTensors.markers, *Fp8.markers}
_METHOD = ("quant_method", "method")
CONFIG_FIELDS = ("quantization_config", "compression_config")
# Files beside config.json, and the methods that each may be for when it names none. The first is the default.
_SETTINGS_FILES = {
    "quantize_config.json": ("gptq", "awq"),
    "quant_config.json": ("awq", "gptq"),
    "hf_quant_config.json": ("modelopt",),
    "quantization_config.json": ("auto-round", "gptq", "awq"),
}


def find_format(folder: Path, config: Fields, tensors: dict[str, torch.Tensor]) -> Format:
    """From config.json, merged with the other files that hold settings for the same method."""
    holders = (config, config.child("text_config"))
    sources = [holder.child(name) for holder in holders for name in CONFIG_FIELDS if name in holder][:1]
    method = _method(sources[0]) if sources else None
    for name, methods in _SETTINGS_FILES.items():
        if (folder / name).exists():
            file = Fields.read(folder / name)
            named = _method(file)
            method = method or named or methods[0]
            # A file for another method is left from an earlier save: the tensors cannot fit both.
            if method in ([named] if named else methods):
                sources.append(file)
    if not sources:
        raise _no_settings(folder, tensors)
    if method == "torchao":
        raise UnsupportedError(f"{sources[0].place}: load a torchao checkpoint with transformers, then call repack_")
    settings = Fields.merge(sources)
    return _FORMATS[settings.choice(settings.spelling(*_METHOD), *_FORMATS, default=method)](settings)


def has_markers(tensors: dict[str, torch.Tensor]) -> bool:
    """True if some layer is stored in another library's format."""
    return any(key.rpartition(".")[2] in _MARKERS for key in tensors)


def _method(settings: Fields) -> str | None:
    if (name := settings.spelling(*_METHOD)) in settings:
        return settings.get(name, str).lower()
    # These two did not name themselves at first.
    if settings.values.get("load_in_4bit") or settings.values.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else None


def _no_settings(folder: Path, tensors: dict[str, torch.Tensor]) -> FormatError:
    problem = f"{folder} has no quantization_config in config.json, and none of {', '.join(_SETTINGS_FILES)}"
    for key, x in tensors.items():
        # transformers would cast such codes, and use them without their scales.
        if key.endswith(("weight", "weight_packed")) and (x.itemsize == 1 or not x.is_floating_point()):
            return FormatError(f"{problem}, yet {key} is quantised, as {x.dtype}; restore the checkpoint's settings")
    return FormatError(f"{problem}; load an unquantised model with transformers, then call quantize_")
