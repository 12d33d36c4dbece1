"""A compiler command over NVRTC: `nvrtc_worker.py LIBRARY SOURCE CUBIN [FLAG...]`.

NVRTC does not scale across threads, so each build is a process. This file imports nothing of ours.
"""

import ctypes
import os
import sys
from pathlib import Path


def main(library: str, source: str, cubin: str, *flags: str) -> int:
    from cuda.bindings import nvrtc

    # The bindings use a copy that is already loaded, so load the one that is in the cache key.
    # Some wheels of it cannot find their own builtins.
    for path in [*Path(library).parent.glob("libnvrtc-builtins.so.*"), library]:
        ctypes.CDLL(str(path))
    _, program = nvrtc.nvrtcCreateProgram(Path(source).read_bytes(), os.fsencode(source), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))

    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    sys.stdout.buffer.write(log.rstrip(b"\0"))
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        return 1

    image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, image)
    Path(cubin).write_bytes(image)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
