"""Which format a checkpoint folder is in."""

from collections.abc import Callable
from pathlib import Path

from cutlass_backend.errors import FormatError, UnsupportedError
from cutlass_backend.weights.importers.awq import Awq
from cutlass_backend.weights.importers.compressed_tensors import CompressedTensors
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.fp8 import Fp8
from cutlass_backend.weights.importers.gptq import Gptq
from cutlass_backend.weights.importers.layer import Format

_FORMATS: dict[str, Callable[[Fields], Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
}
CONFIG_FIELDS = ("quantization_config", "compression_config")
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def find_format(folder: Path, config: Fields) -> Format | None:
    """None if the folder names no other library's format."""
    for holder in (config, config.child("text_config")):
        for name in CONFIG_FIELDS:
            if name in holder:
                return _format(holder.child(name))
    for file, method in _OLDER_FILES.items():
        if (folder / file).exists():
            return _format(Fields.read(folder / file), method)
    return None


def not_quantized(folder: Path) -> FormatError:
    return FormatError(
        f"{folder} has no quantization_config in config.json, and no {' or '.join(_OLDER_FILES)}; "
        "load an unquantised model with transformers, then call quantize_"
    )


def _format(quantization: Fields, default: str | None = None) -> Format:
    if quantization.values.get("quant_method") == "torchao":
        raise UnsupportedError(f"{quantization.place}: load a torchao checkpoint with transformers, then call repack_")
    if quantization.values.get("load_in_4bit") or quantization.values.get("load_in_8bit"):
        default = "bitsandbytes"  # which did not name itself at first
    return _FORMATS[quantization.choice("quant_method", *_FORMATS, default=default)](quantization)
