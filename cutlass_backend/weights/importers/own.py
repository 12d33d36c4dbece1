"""Weights that `quantize_` or `sparsify_` made, as `save_pretrained` leaves them."""

from typing import cast

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights import saving
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.importers.layer import StoredLayer


def saved_layers(tensors: dict[str, torch.Tensor]) -> list[str]:
    """Those whose weight is a header."""
    is_header = {key: x.dim() == 1 and x.dtype == torch.uint8 for key, x in tensors.items() if key.endswith(".weight")}
    return sorted(key.removesuffix(".weight") for key in is_header if is_header[key])


def read(layer: StoredLayer, dtype: torch.dtype) -> CompressedWeight:
    key = f"{layer.name}.weight"
    parts = {name: x.to(layer.device, copy=True) for name, x in saving.pop_parts(layer.unread, key).items()}
    weight = saving.restore(bytes(layer.unread.pop(key).tolist()), parts)
    if weight.shape != layer.shape:
        raise FormatError(f"its weight is {list(weight.shape)}, but the config implies {list(layer.shape)}")
    return cast(CompressedWeight, weight.to(dtype))
