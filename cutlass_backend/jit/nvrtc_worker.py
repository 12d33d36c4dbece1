"""A compiler command over NVRTC: `nvrtc_worker.py LIBRARY SOURCE CUBIN [FLAG...]`. The PTX goes beside the cubin.

NVRTC does not scale across threads, so each build is a process. It uses the standard library alone,
since importing CUDA's Python bindings would slow every build.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path


def main(library: str, source: str, cubin: str, *flags: str) -> None:
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # some wheels of NVRTC cannot find their own
    nvrtc = ctypes.CDLL(library)
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    program = ctypes.c_void_p()

    def check(status: int) -> None:
        if status:
            sys.exit(f"error: {nvrtc.nvrtcGetErrorString(status).decode()}")

    def fetch(get_size: Callable[..., int], get: Callable[..., int]) -> bytes:
        size = ctypes.c_size_t()
        check(get_size(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(get(program, buffer))
        return buffer.raw

    text = Path(source).read_bytes()
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, os.fsencode(source), 0, None, None))
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags)))
    sys.stdout.buffer.write(fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0"))
    check(status)
    Path(cubin).write_bytes(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    Path(cubin).with_suffix(".ptx").write_bytes(fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0"))


if __name__ == "__main__":
    main(*sys.argv[1:])
