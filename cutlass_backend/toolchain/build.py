"""Builds a cubin with NVRTC, and embeds it in a shared library with the C compiler."""

import os
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cutlass_backend import cache
from cutlass_backend.toolchain import command, includes, locate

CACHE_SECTION = "kernels"
_LIBRARY = "kernel.so"
_DEVICE_FLAGS = ("-std=c++17", "-default-device", "-minimal", "-DNDEBUG", "--ptxas-options=-v")
_NVCC_FLAGS = ("-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", "--ptxas-options=-v")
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

    @property
    def products(self) -> tuple[str, ...]:
        """In the order in which they are made."""
        return "kernel.ptx", "kernel.cubin", _LIBRARY

    @property
    def flags(self) -> dict[str, tuple[str, ...]]:
        """By compiler. Only a standalone folder's Makefile uses nvcc, in NVRTC's place."""
        arch = f"-arch={self.target}"
        return {"nvrtc": (arch, *_DEVICE_FLAGS), "nvcc": (arch, *_NVCC_FLAGS), "cc": _HOST_FLAGS}


def build(sources: Sources) -> Path:
    """The library's path, compiled now unless it is cached. Raises ToolchainError, CacheError or BuildError."""
    with _keying:
        key = _key(sources)
    return cache.find_or_create(CACHE_SECTION, key, partial(_compile, sources)) / _LIBRARY


def _key(sources: Sources) -> str:
    # The size tells NVRTC's patch releases apart. No path is in the key, so a cache can move.
    compiler = locate.nvrtc_version(), locate.nvrtc().stat().st_size
    headers = [includes.fingerprint(text, locate.search_path()) for text in sources.files.values()]
    return cache.digest(sources.files, sources.target, _DEVICE_FLAGS, _HOST_FLAGS, compiler, headers, locate.host())


def _compile(sources: Sources, directory: Path) -> None:
    cc = locate.c_compiler()
    for name, text in sources.files.items():
        (directory / name).write_text(text)
    nvrtc = [sys.executable, "-S", str(Path(__file__).with_name("nvrtc_worker.py")), str(locate.nvrtc())]
    command.run([*nvrtc, "kernel.cu", "kernel.cubin", *sources.flags["nvrtc"], *locate.include_flags()], directory)
    command.run([*cc, "launcher.c", "-o", _LIBRARY, *sources.flags["cc"], *locate.include_flags(), "-ldl"], directory)
