"""The tensors in a checkpoint's files, and among them the weights that `quantize_` or `sparsify_` made."""

import re
from contextlib import suppress
from pathlib import Path

import torch

from cutlass_backend.errors import FormatError, UnsupportedError
from cutlass_backend.weights import header, naming, saving
from cutlass_backend.weights.importers.fields import Fields

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def refuse_adapter(folder: Path) -> None:
    """Refuses a folder with a LoRA adapter. transformers would apply it, so ignoring it would give another model."""
    if found := [name for name in _ADAPTER_FILES if (folder / name).exists()]:
        raise UnsupportedError(
            f"{folder} holds a LoRA or other PEFT adapter ({', '.join(found)}), which load_quantized does not apply; "
            "keep it in a folder of its own, and call "
            "peft.PeftModel.from_pretrained(load_quantized(model_folder), adapter_folder)"
        )


def map_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Every tensor by name, backed by its file, so that nothing is read before it is used."""
    entry = _entry_file(folder)
    index = folder / "model.safetensors.index.json"
    if entry != index and index.exists():
        # save_pretrained deletes old shards, but not an old single file. So shards of ours are the newer save.
        with suppress(FormatError):
            if has_headers(shards := _map_shards(index)):
                return shards
    return _map_shards(entry) if entry.suffix == ".json" else map_file(entry)


def _entry_file(folder: Path) -> Path:
    # AutoGPTQ names its file after the settings, as in gptq_model-4bit-128g.safetensors.
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found)
            raise FormatError(f"{folder} has no model.safetensors.index.json to choose among {names}")
    raise FormatError(f"{folder} has no .safetensors file; other weight files are not read")


def _map_shards(index: Path) -> dict[str, torch.Tensor]:
    weight_map = Fields.read(index).child("weight_map")
    shard_of = {name: weight_map.get(name, str) for name in weight_map.values}
    if not shard_of:
        raise FormatError(f"{index} has no weight_map")

    tensors: dict[str, torch.Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        # The name is checked, not where it resolves: the files of a Hugging Face cache are links out of the folder.
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise FormatError(f"{index} lists {shard!r}, which is not the name of a .safetensors file beside it")
        found = map_file(index.parent / shard)
        if repeated := found.keys() & tensors.keys():
            raise FormatError(f"{index}: {min(repeated)} is in both {shard} and another shard")
        tensors |= found
    if absent := shard_of.keys() - tensors.keys():
        raise FormatError(f"{index} lists {min(absent)}, which {shard_of[min(absent)]} does not hold")
    return tensors


def map_file(path: Path) -> dict[str, torch.Tensor]:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error}") from error
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is truncated, or is not a safetensors file: {error}") from error


def is_header(key: str, tensor: torch.Tensor) -> bool:
    return key.endswith("weight") and tensor.dim() == 1 and tensor.dtype == torch.uint8


def has_headers(tensors: dict[str, torch.Tensor]) -> bool:
    return any(is_header(key, tensor) for key, tensor in tensors.items())


def saved_layers(tensors: dict[str, torch.Tensor]) -> list[str]:
    """The names of the layers whose weight is a header."""
    return sorted(key.removesuffix(".weight") for key, tensor in tensors.items() if is_header(key, tensor))


def split_by_headers(tensors: dict[str, torch.Tensor], keys: list[str]) -> None:
    """Moves the cuts between weights that were saved as one. Raises FormatError.

    transformers cuts each tensor into equal chunks, which is wrong if the weights differ in format.
    """
    texts = re.findall(rb"\{[^}]*\}", b"".join(bytes(tensors[key].tolist()) for key in keys))
    if len(texts) != len(keys) or len(set(texts)) == 1:
        return
    chunks = [saving.pop_parts(tensors, key) for key in keys]
    rest = {name: torch.cat([x[name] for x in chunks if name in x]) for name in set().union(*chunks)}
    for key, text in zip(keys, texts, strict=True):
        tensors[key] = torch.tensor(list(text), dtype=torch.uint8)
        with naming(key.removesuffix(".weight")):
            _, expected, _ = header.expect(text, rest)
        for name in expected.keys() & rest.keys():
            rows = len(expected[name])
            # Concatenation promoted scales of several dtypes to one that holds them all.
            tensors[f"{key}.{name}"], rest[name] = rest[name][:rows].to(expected[name].dtype), rest[name][rows:]
    if extra := sorted(name for name, x in rest.items() if len(x)):
        raise FormatError(f"{', '.join(keys)} were saved as one, with more {extra[0]} than their headers call for")
