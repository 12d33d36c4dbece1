"""Finds a library in the cache, or has its compiler make it."""

import os
import threading
from functools import partial
from pathlib import Path

from cutlass_backend.jit import cache
from cutlass_backend.jit.command import LIBRARY
from cutlass_backend.jit.inventory import KERNELS
from cutlass_backend.jit.nvcc import NvccSources
from cutlass_backend.jit.nvrtc import NvrtcSources

Sources = NvrtcSources | NvccSources

# The first key reads every header. Builds that start together would each do that, fighting over the GIL.
_keying = threading.Lock()
os.register_at_fork(before=_keying.acquire, after_in_parent=_keying.release, after_in_child=_keying.release)


def build(sources: Sources) -> Path:
    """The library's path, compiled now unless it is cached. Raises ToolchainError, CacheError or BuildError."""
    return cache.find_or_create(KERNELS, _key(sources), partial(_compile, sources)) / LIBRARY


def find(sources: Sources) -> Path | None:
    """The library's path, if it is cached. Raises ToolchainError."""
    entry = cache.find(KERNELS, _key(sources))
    return entry / LIBRARY if entry else None


def _key(sources: Sources) -> str:
    with _keying:
        return sources.key()


def _compile(sources: Sources, directory: Path) -> None:
    for name, text in sources.files.items():
        (directory / name).write_text(text, encoding="utf-8")
    sources.compile(directory)
