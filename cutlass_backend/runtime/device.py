"""Describes a torch device in the terms of `spec`."""

from functools import cache
from typing import Any

import torch

from cutlass_backend import settings
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import Arch, Gpu

_ARCHS = {8: Arch.SM80, 9: Arch.SM90}


def gpu_of(device: torch.device) -> Gpu:
    """Raises UnsupportedError unless we have kernels for this device."""
    if device.type != "cuda" or torch.version.hip:
        raise UnsupportedError(f"the tensors are on {device.type}, not on an NVIDIA GPU")
    return _describe(index_of(device), settings.arch())


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@cache
def _describe(index: int, forced_arch: str | None) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    arch = Arch(forced_arch) if forced_arch and card.major >= min(_ARCHS) else _ARCHS.get(card.major)
    if arch is None:
        raise UnsupportedError(f"{card.name} is sm{card.major}{card.minor}, and our kernels need sm80 to sm90")
    bytes_per_us = 2 * card.memory_clock_rate / 1000 * card.memory_bus_width / 8
    shared_bytes = min(card.shared_memory_per_block_optin, Gpu.typical(arch).shared_bytes)
    return Gpu(arch, card.multi_processor_count, bytes_per_us, shared_bytes)
