"""Builds sources into a shared library, with NVRTC and a C compiler or with nvcc, unless the cache has it."""

import os
import shutil
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cutlass_backend import settings, templates
from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import background, cache, command, keys, locate, nvrtc, slots
from cutlass_backend.jit.command import LIBRARY
from cutlass_backend.jit.inventory import KERNELS

_DEVICE_FLAGS = ("-std=c++17", "-default-device", "-minimal", "-DNDEBUG", "--ptxas-options=-v")
_NVCC_CUBIN_FLAGS = ("-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", "--ptxas-options=-v")
# A launcher takes longer to compile at -O2, and launches no faster.
_HOST_FLAGS = ("-std=gnu11", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
NVCC_BYTES_PER_BUILD = 5 * 2**30
# Every library holds its own CUDA runtime and template instances. Hiding them keeps two libraries from sharing one.
_NVCC_LIBRARY_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "--ptxas-options=-v", "-shared"),
    *("-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-Xlinker=--version-script=exports.map"),
)
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_NVRTC_PATIENCE_SECONDS = 60  # a process that is suspended keeps its slots


@dataclass(frozen=True)
class NvrtcSources:
    """Device code, which NVRTC builds into a cubin, and host code in C, which embeds the cubin in a library."""

    device: str
    host: str
    target: str  # as in "sm_90a"

    @property
    def files(self) -> dict[str, str]:
        return {nvrtc.SOURCE: self.device, "launcher.c": self.host}

    @property
    def preamble(self) -> str:
        """The headers that a compile server parses once, for all the sources that start with them."""
        return nvrtc.preamble_of(self.device)

    @property
    def products(self) -> tuple[str, ...]:
        """The files that a build makes, in the order in which it makes them."""
        return nvrtc.PTX, nvrtc.CUBIN, LIBRARY

    @property
    def flags(self) -> dict[str, tuple[str, ...]]:
        """Each compiler's flags. nvcc's are for a standalone folder, whose Makefile can use it in place of NVRTC."""
        arch = f"-arch={self.target}"
        return {"nvrtc": (arch, *_DEVICE_FLAGS), "nvcc": (arch, *_NVCC_CUBIN_FLAGS), "cc": _HOST_FLAGS}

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
        cc = [*locate.c_compiler(), "launcher.c", "-o", LIBRARY, *self.flags["cc"], *locate.include_flags(), "-ldl"]
        with _nvrtc_slot():
            nvrtc.compile_in(directory, self.flags["nvrtc"])
            command.run(cc, directory)


@dataclass(frozen=True)
class NvccSources:
    """One CUDA source with both device and host code. nvcc takes gigabytes, so only a few build at a time."""

    source: str
    target: str  # as in "sm_90a"

    @property
    def files(self) -> dict[str, str]:
        return {"kernel.cu": self.source, "exports.map": (templates.ROOT / "exports.map").read_text(encoding="utf-8")}

    @property
    def products(self) -> tuple[str, ...]:
        return (LIBRARY,)

    @property
    def flags(self) -> dict[str, tuple[str, ...]]:
        """PTX is included so that later GPUs can run the code, unless the target is arch-specific, as sm_90a is."""
        virtual = self.target.replace("sm_", "compute_")
        codes = [self.target] if self.target.endswith("a") else [self.target, virtual]
        return {"nvcc": (*(f"-gencode=arch={virtual},code={code}" for code in codes), *_NVCC_LIBRARY_FLAGS)}

    @property
    def versions(self) -> dict[str, str]:
        return {"nvcc": locate.version_or_none(locate.nvcc_version)}

    @staticmethod
    def search_path() -> list[Path]:
        """The include path, without CUDA and CCCL: nvcc brings the versions of those that suit it."""
        return [templates.ROOT, locate.cutlass_headers()]

    def key(self) -> str:
        headers = keys.fingerprint(self.source, self.search_path())
        injected = [os.environ[name] for name in _FLAG_VARIABLES if os.environ.get(name)]
        return keys.with_compiler(KERNELS, keys.of(self.files, self.flags, headers, injected), locate.nvcc_version)

    def compile(self, directory: Path) -> None:
        nvcc = locate.nvcc()
        # nvcc hands its paths to a shell, so it is shown only links with plain names.
        links = [directory / f"include{index}" for index, _ in enumerate(self.search_path())]
        for link, headers in zip(links, self.search_path(), strict=True):
            link.symlink_to(headers)
        links.append(directory / "lib")
        links[-1].symlink_to(nvcc.resolve().parent.parent / "lib")  # a wheel has no lib64
        paths = [*(f"-I{link.name}" for link in links[:-1]), "-Llib"]
        with slots.hold("nvcc", nvcc_jobs):
            command.run(
                [str(nvcc), "kernel.cu", "-o", LIBRARY, *self.flags["nvcc"], *paths, *nvcc_host_flags()], directory
            )
        for link in links:
            link.unlink()


def check_nvcc() -> None:
    """Raises ToolchainError unless there is an nvcc whose libraries this machine's driver can load."""
    version, newest = locate.nvcc_version(), locate.cuda_major()
    if newest and int(version.partition(".")[0]) > newest:
        raise ToolchainError(
            f"{locate.nvcc()} is nvcc {version}, and the driver supports only CUDA {newest}. "
            f"Upgrade the driver, or set {settings.nvcc.variable} to an nvcc {newest}."
        )


def nvcc_host_flags() -> list[str]:
    """Points nvcc at the user's C++ compiler. It takes one program, so a launcher such as ccache is left out."""
    if not settings.cxx_compiler():
        return []
    words = locate.cxx_compiler()
    last = max(index for index, word in enumerate(words) if shutil.which(word))
    return [f"-ccbin={words[last]}", *(f"-Xcompiler={flag}" for flag in words[last + 1 :])]


def nvcc_jobs() -> int:
    """How many nvcc builds the cores and the free memory allow at once."""
    return max(1, min(settings.build_jobs(), command.available_bytes() // NVCC_BYTES_PER_BUILD))


def _nvrtc_slot() -> AbstractContextManager[None]:
    """By default there is a slot for each core that we may use, so ranks that are pinned apart do not share theirs."""
    cores = None if settings.build_jobs.is_set() else sorted(os.sched_getaffinity(0))
    return slots.hold("nvrtc", settings.build_jobs, group=cores, patience=_NVRTC_PATIENCE_SECONDS)


Sources = NvrtcSources | NvccSources

# Computing the first key reads every header. Without this lock, builds that start together would each do so.
_keying = threading.Lock()
os.register_at_fork(before=_keying.acquire, after_in_parent=_keying.release, after_in_child=_keying.release)


def build(sources: Sources) -> Path:
    """The library's path, compiled now unless it is cached. Raises ToolchainError, CacheError or BuildError."""
    return cache.find_or_create(KERNELS, _key(sources), partial(_compile, sources)) / LIBRARY


def find(sources: Sources) -> Path | None:
    """The library's path, if it is cached. Raises ToolchainError."""
    entry = cache.find(KERNELS, _key(sources))
    return entry / LIBRARY if entry else None


def start_server(sample: NvrtcSources) -> None:
    """Starts precompiling the sample's preamble, for kernels that are not known yet. It never waits or raises.

    It does nothing once the cache holds any kernel, since the process may then need no build at all.
    """

    def precompile() -> None:
        if cache.is_empty(KERNELS) and not cache.is_read_only():
            locate.c_compiler()  # without which nothing can be built
            with _nvrtc_slot():
                nvrtc.precompile(sample.device, sample.flags["nvrtc"])

    background.once((sample.preamble, sample.target), precompile)


def _key(sources: Sources) -> str:
    with _keying:
        return sources.key()


def _compile(sources: Sources, directory: Path) -> None:
    for name, text in sources.files.items():
        (directory / name).write_text(text, encoding="utf-8")
    sources.compile(directory)
