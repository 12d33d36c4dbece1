"""Builds a cubin with NVRTC, and embeds it in a shared library with the C compiler."""

import sys
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.jit import command, keys, locate
from cutlass_backend.jit.command import LIBRARY

_DEVICE_FLAGS = ("-std=c++17", "-default-device", "-minimal", "-DNDEBUG", "--ptxas-options=-v")
_NVCC_FLAGS = ("-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", "--ptxas-options=-v")
_HOST_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")


@dataclass(frozen=True)
class NvrtcSources:
    device: str
    host: str
    target: str  # as in "sm_90a"

    @property
    def files(self) -> dict[str, str]:
        return {"kernel.cu": self.device, "launcher.c": self.host}

    @property
    def products(self) -> tuple[str, ...]:
        """In the order in which they are made."""
        return "kernel.ptx", "kernel.cubin", LIBRARY

    @property
    def flags(self) -> dict[str, tuple[str, ...]]:
        """By compiler. Only a standalone folder's Makefile uses nvcc, in NVRTC's place."""
        arch = f"-arch={self.target}"
        return {"nvrtc": (arch, *_DEVICE_FLAGS), "nvcc": (arch, *_NVCC_FLAGS), "cc": _HOST_FLAGS}

    @property
    def versions(self) -> dict[str, str]:
        cc = locate.version_or_none(lambda: locate.compiler_version(*locate.c_compiler()))
        return {"nvrtc": locate.nvrtc_version(), "cc": cc}

    @staticmethod
    def search_path() -> list[Path]:
        return locate.search_path()

    def key(self) -> str:
        # The size tells NVRTC's patch releases apart. No path is in the key, so a cache can move.
        compiler = locate.nvrtc_version(), locate.nvrtc().stat().st_size
        headers = [keys.fingerprint(text, self.search_path()) for text in self.files.values()]
        return keys.of(self.files, self.target, _DEVICE_FLAGS, _HOST_FLAGS, compiler, headers)

    def compile(self, directory: Path) -> None:
        cc, paths = locate.c_compiler(), locate.include_flags()
        nvrtc = [sys.executable, "-S", str(Path(__file__).with_name("nvrtc_worker.py")), str(locate.nvrtc())]
        command.run([*nvrtc, "kernel.cu", "kernel.cubin", *self.flags["nvrtc"], *paths], directory)
        command.run([*cc, "launcher.c", "-o", LIBRARY, *self.flags["cc"], *paths, "-ldl"], directory)
