"""What the NVIDIA driver says of this machine. Nothing here initialises CUDA, so a process stays safe to fork."""

import ctypes
from functools import cache
from typing import NamedTuple

_TEXT_BYTES = 96


class Machine(NamedTuple):
    """Each is None where there is no driver."""

    gpu: str | None = None  # the first
    driver: str | None = None


@cache
def machine() -> Machine:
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
