"""Describes a torch device in the terms of `spec`, and looks after its memory."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from cutlass_backend import log, settings
from cutlass_backend.errors import ToolchainError, UnsupportedError
from cutlass_backend.jit import locate
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.spec import Arch, Gpu

_ARCHS = {8: Arch.SM80, 9: Arch.SM90, 10: Arch.SM100, 12: Arch.SM120}
_BLACKWELL_NVRTC = (12, 8)
_PLENTY = 0.25  # of a GPU's memory
_is_returning_memory = ContextVar("is_returning_memory", default=False)
T = TypeVar("T")


def gpu_of(device: torch.device) -> Gpu:
    """Describes a device. Raises UnsupportedError unless we have kernels for it."""
    if device.type != "cuda" or torch.version.hip:
        raise UnsupportedError(f"the tensors are on {device.type}, not on an NVIDIA GPU")
    return _describe(index_of(device), settings.arch())


def warn_of_unusable(values: Iterable[object]) -> None:
    """Says once why none of our kernels can run on a GPU that holds one of these tensors."""
    for device in {x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda}:
        try:
            gpu_of(device)
        except UnsupportedError as reason:
            log.warn_once(f"GEMMs are left to torch, because {reason}")


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def is_in_use(device: torch.device) -> bool:
    """Whether it is a GPU, and this process has started CUDA."""
    return device.type == "cuda" and bool(torch.cuda.is_initialized())


def free_bytes(device: torch.device) -> int:
    """The memory that torch could still allocate."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def has_plenty_free(device: torch.device, needed_bytes: int = 0) -> bool:
    """Whether the driver could give out that much, and still have a good share of the GPU's memory free."""
    free, total = torch.cuda.mem_get_info(device)
    return bool(free > needed_bytes + _PLENTY * total)


@contextmanager
def returning_memory(device: torch.device) -> Iterator[None]:
    """Gives the driver back what functions called inside have allocated. Torch's allocator would keep it reserved.

    That takes tens of milliseconds, so while memory is plentiful, it is left to any such block around this one.
    """
    is_inner, token = _is_returning_memory.get(), _is_returning_memory.set(True)
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # which hold their tensors
        raise
    finally:
        _is_returning_memory.reset(token)
        if not (is_inner and is_in_use(device) and has_plenty_free(device)):
            torch.cuda.empty_cache()


@cache
def _describe(index: int, forced_arch: str | None) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    arch = Arch(forced_arch) if forced_arch and card.major >= min(_ARCHS) else _ARCHS.get(card.major)
    if arch is None:
        remedy = f"; {settings.arch.variable}=sm80 runs those of sm80 on it" if card.major > min(_ARCHS) else ""
        needed = "sm80 to sm90, sm100, sm103, sm120 or sm121"
        raise UnsupportedError(f"{card.name} is sm{card.major}{card.minor}, and our kernels need {needed}{remedy}")
    _check_nvrtc(arch)
    typical = Gpu.typical(arch)
    bytes_per_us = 2 * card.memory_clock_rate / 1000 * card.memory_bus_width / 8  # zero if the driver omits either
    shared_bytes = min(card.shared_memory_per_block_optin, typical.shared_bytes)
    return Gpu(arch, card.multi_processor_count, bytes_per_us or typical.peak_bytes_per_us, shared_bytes)


def _check_nvrtc(arch: Arch) -> None:
    """Refuses an NVRTC that predates the arch, or is of a later major release than the driver, which rejects cubins."""
    try:
        version = locate.nvrtc_version()
    except ToolchainError:  # a build reports that, and cached kernels may not need one
        return
    release = tuple(map(int, version.split(".")))
    if arch in (Arch.SM100, Arch.SM120) and release < _BLACKWELL_NVRTC:
        raise UnsupportedError(
            f"{locate.nvrtc()} is NVRTC {version}, and {arch} needs 12.8 or newer; install a torch for such a CUDA"
        )
    if (newest := locate.cuda_major()) and release[0] > newest:
        raise UnsupportedError(
            f"{locate.nvrtc()} is NVRTC {version}, and the driver supports only CUDA {newest}; "
            "upgrade the driver, or remove that NVRTC so that torch's own is found"
        )


def our_launches(work: Callable[[], T]) -> tuple[T, list[str]]:
    """The result of `work`, and the name of each of our kernels that the profiler saw on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        result = work()
        torch.cuda.synchronize()
    events = trace.events() or []
    return result, [e.name for e in events if e.device_type == DeviceType.CUDA and e.name.startswith(NAME_PREFIX)]
