"""What the NVIDIA driver says of this machine. Nothing here initialises CUDA, so a process stays safe to fork."""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_TEXT_BYTES = 96


class Machine(NamedTuple):
    """Each is None where there is no driver."""

    gpu: str | None = None  # the first
    driver: str | None = None


@cache
def machine() -> Machine:
    """A container may bring a libcuda that is newer than the kernel's driver, or lack NVML."""
    gpu, release = _ask_nvml()
    return Machine(gpu, " with libcuda ".join(dict.fromkeys(filter(None, [release, _libcuda_release()]))) or None)


def _libcuda_release() -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")
        found = re.search(rb"/libcuda\.so\.(\d{3}[.\d]*)", Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    return found[1].decode() if found else None


def _ask_nvml() -> Machine:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return Machine()
    except OSError:
        return Machine()
    name, version = (ctypes.create_string_buffer(_TEXT_BYTES) for _ in range(2))
    gpu = ctypes.c_void_p()
    nvml.nvmlSystemGetDriverVersion(version, _TEXT_BYTES)
    if not nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)):
        nvml.nvmlDeviceGetName(gpu, name, _TEXT_BYTES)
    nvml.nvmlShutdown()
    return Machine(name.value.decode() or None, version.value.decode() or None)


@cache
def cuda_major() -> int | None:
    """Of the newest CUDA that the driver supports. Asking does not initialise CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None
