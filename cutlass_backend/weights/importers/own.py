"""Weights that `quantize_` or `sparsify_` made, as `save_pretrained` leaves them."""

from typing import cast

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights import saving
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.importers.layer import StoredLayer


def is_header(key: str, tensor: torch.Tensor) -> bool:
    return key.endswith("weight") and tensor.dim() == 1 and tensor.dtype == torch.uint8


def has_headers(tensors: dict[str, torch.Tensor]) -> bool:
    return any(is_header(key, tensor) for key, tensor in tensors.items())


def saved_layers(tensors: dict[str, torch.Tensor]) -> list[str]:
    """Those whose weight is a header."""
    return sorted(key.removesuffix(".weight") for key, tensor in tensors.items() if is_header(key, tensor))


def read(layer: StoredLayer, dtype: torch.dtype) -> CompressedWeight:
    key = f"{layer.name}.weight"
    parts = {name: x.to(layer.device, copy=True) for name, x in saving.pop_parts(layer.unread, key).items()}
    weight = saving.restore(bytes(layer.unread.pop(key).tolist()), parts)
    if weight.shape != layer.shape:
        raise FormatError(f"its weight is {list(weight.shape)}, but the config implies {list(layer.shape)}")
    return cast(CompressedWeight, weight.to(dtype))
