"""Describes a torch device in the terms of `spec`."""

from functools import cache

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import Arch, Gpu

_ARCHS = {8: Arch.SM80, 9: Arch.SM90}


def gpu_of(device: torch.device) -> Gpu:
    """Raises UnsupportedError unless we have kernels for this device."""
    if device.type != "cuda" or torch.version.hip:
        raise UnsupportedError(f"the tensors are on {device.type}, not on an NVIDIA GPU")
    return _describe(index_of(device))


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@cache
def _describe(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    if card.major not in _ARCHS:
        raise UnsupportedError(f"{card.name} is sm{card.major}{card.minor}, and our kernels need sm80 to sm90")
    transfers_per_us = 2 * card.memory_clock_rate / 1000
    return Gpu(_ARCHS[card.major], card.multi_processor_count, transfers_per_us * card.memory_bus_width / 8)
