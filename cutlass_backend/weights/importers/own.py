"""Weights that `quantize_` or `sparsify_` made, as `save_pretrained` leaves them."""

import re
from typing import cast

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights import header, saving
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.importers.layer import StoredLayer
from cutlass_backend.weights.naming import naming


def is_header(key: str, tensor: torch.Tensor) -> bool:
    return key.endswith("weight") and tensor.dim() == 1 and tensor.dtype == torch.uint8


def has_headers(tensors: dict[str, torch.Tensor]) -> bool:
    return any(is_header(key, tensor) for key, tensor in tensors.items())


def saved_layers(tensors: dict[str, torch.Tensor]) -> list[str]:
    """Those whose weight is a header."""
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
            expected, *_ = header.expect(text, rest)
        for name in expected.keys() & rest.keys():
            rows = len(expected[name])
            # Concatenation promoted scales of several dtypes to one that holds them all.
            tensors[f"{key}.{name}"], rest[name] = rest[name][:rows].to(expected[name].dtype), rest[name][rows:]
    if extra := sorted(name for name, x in rest.items() if len(x)):
        raise FormatError(f"{', '.join(keys)} were saved as one, with more {extra[0]} than their headers call for")


def read(layer: StoredLayer, dtype: torch.dtype) -> CompressedWeight:
    key = f"{layer.name}.weight"
    parts = {name: x.to(layer.device, copy=True) for name, x in saving.pop_parts(layer.unread, key).items()}
    weight = saving.restore(bytes(layer.unread.pop(key).tolist()), parts)
    if weight.shape != layer.shape:
        raise FormatError(f"its weight is {list(weight.shape)}, but the config implies {list(layer.shape)}")
    return cast(CompressedWeight, weight.to(dtype))
