"""Builds a cubin with NVRTC, and embeds it in a shared library with the C compiler."""

import os
import platform
import shlex
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cutlass_backend import cache, templates
from cutlass_backend.errors import BuildError
from cutlass_backend.toolchain import includes, locate

CACHE_SECTION = "kernels"
_LIBRARY = "kernel.so"
_LOG = "build.log"
_DEVICE_FLAGS = ("-std=c++17", "-default-device", "-minimal", "-DNDEBUG", "--ptxas-options=-v")
_HOST_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")

# The first key reads every header. Builds that start together would each do that, fighting over the GIL.
_keying = threading.Lock()
os.register_at_fork(before=_keying.acquire, after_in_parent=_keying.release, after_in_child=_keying.release)


@dataclass(frozen=True)
class Sources:
    device: str
    host: str
    target: str  # as in "sm_90a"

    @property
    def files(self) -> dict[str, str]:
        return {"kernel.cu": self.device, "launcher.c": self.host}


def build(sources: Sources) -> Path:
    """The library's path, compiled now unless it is cached. Raises ToolchainError, CacheError or BuildError."""
    with _keying:
        key = _key(sources)
    return cache.find_or_create(CACHE_SECTION, key, partial(_compile, sources)) / _LIBRARY


def _search_path() -> list[Path]:
    cccl = locate.cccl_headers()  # CUTLASS spells its headers both with and without "cccl/"
    return list(dict.fromkeys([templates.ROOT, locate.cutlass_headers(), cccl, locate.cuda_headers(), cccl.parent]))


def _key(sources: Sources) -> str:
    # The size tells NVRTC's patch releases apart. No path is in the key, so a cache can move.
    compiler = locate.nvrtc_version(), locate.nvrtc().stat().st_size
    headers = [includes.fingerprint(text, _search_path()) for text in sources.files.values()]
    host = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    return cache.digest(sources.files, sources.target, _DEVICE_FLAGS, _HOST_FLAGS, compiler, headers, host)


def _compile(sources: Sources, directory: Path) -> None:
    cc = locate.c_compiler()
    for name, text in sources.files.items():
        (directory / name).write_text(text)
    include_flags = [f"-I{path}" for path in _search_path()]
    nvrtc = [sys.executable, "-S", str(Path(__file__).with_name("nvrtc_worker.py")), str(locate.nvrtc())]
    _run([*nvrtc, "kernel.cu", "kernel.cubin", f"-arch={sources.target}", *_DEVICE_FLAGS, *include_flags], directory)
    _run([*cc, "launcher.c", "-o", _LIBRARY, *_HOST_FLAGS, *include_flags, "-ldl"], directory)


def _run(command: list[str], directory: Path) -> None:
    result = subprocess.run(command, cwd=directory, capture_output=True, check=False)
    output = (result.stdout + result.stderr).decode(errors="replace")
    with open(directory / _LOG, "a", errors="replace") as log:
        log.write(f"$ {shlex.join(command)}\n{output}\n")
    if result.returncode:
        errors = (line.strip() for line in output.splitlines() if "error" in line.lower())
        cause = next(errors, f"the compiler exited with status {result.returncode}")
        raise BuildError(f"{cause} (log: {directory / _LOG})")
