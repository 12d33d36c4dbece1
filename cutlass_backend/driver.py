"""What the NVIDIA driver says of this machine. It asks NVML, which unlike CUDA leaves a process safe to fork."""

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
