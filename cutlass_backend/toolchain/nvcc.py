"""Builds a library from one CUDA source with nvcc, a few at a time, since each takes gigabytes."""

import os
import platform
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from cutlass_backend import cache, driver, settings, templates
from cutlass_backend.errors import ToolchainError
from cutlass_backend.toolchain import command, includes, locate
from cutlass_backend.toolchain.command import LIBRARY

BYTES_PER_BUILD = 5 * 2**30
# Every library holds its own CUDA runtime and template instances. Hiding them keeps two libraries from sharing one.
_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "--ptxas-options=-v", "-shared"),
    *("-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-Xlinker=--version-script=exports.map"),
)
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_LAST_VERSION = "stock", "nvcc-version"  # a section of the cache, and a file
_CGROUP_FILES = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))


@dataclass(frozen=True)
class NvccSources:
    source: str
    target: str  # as in "sm_90a"

    @property
    def files(self) -> dict[str, str]:
        return {"kernel.cu": self.source, "exports.map": (templates.ROOT / "exports.map").read_text()}

    @property
    def products(self) -> tuple[str, ...]:
        return (LIBRARY,)

    @property
    def flags(self) -> dict[str, tuple[str, ...]]:
        """PTX lets later GPUs run the code, unless it uses one arch's own instructions."""
        virtual = self.target.replace("sm_", "compute_")
        codes = [self.target] if self.target.endswith("a") else [self.target, virtual]
        return {"nvcc": (*(f"-gencode=arch={virtual},code={code}" for code in codes), *_FLAGS)}

    @property
    def versions(self) -> dict[str, str]:
        return {"nvcc": locate.nvcc_version()}

    @staticmethod
    def search_path() -> list[Path]:
        """nvcc brings the CUDA and CCCL headers that suit it."""
        return [templates.ROOT, locate.cutlass_headers()]

    def key(self) -> str:
        headers = includes.fingerprint(self.source, self.search_path())
        injected = [os.environ[name] for name in _FLAG_VARIABLES if os.environ.get(name)]
        return cache.digest(self.files, self.flags, {"nvcc": _version_for_key()}, headers, locate.host(), *injected)

    def compile(self, directory: Path) -> None:
        nvcc = locate.nvcc()
        # nvcc hands its paths to a shell, so it is shown only links with plain names.
        links = [directory / f"include{index}" for index, _ in enumerate(self.search_path())]
        for link, headers in zip(links, self.search_path(), strict=True):
            link.symlink_to(headers)
        links.append(directory / "lib")
        links[-1].symlink_to(nvcc.resolve().parent.parent / "lib")  # a wheel has no lib64
        paths = [*(f"-I{link.name}" for link in links[:-1]), "-Llib"]
        slot = _take_slot()
        try:
            command.run([str(nvcc), "kernel.cu", "-o", LIBRARY, *self.flags["nvcc"], *paths, *host_flags()], directory)
        finally:
            slot.release()
        for link in links:
            link.unlink()
        cache.write_file(*_LAST_VERSION, locate.nvcc_version())


def check() -> None:
    """Raises ToolchainError unless there is an nvcc whose libraries this machine's driver can load."""
    version, newest = locate.nvcc_version(), driver.cuda_major()
    if newest and int(version.partition(".")[0]) > newest:
        raise ToolchainError(
            f"{locate.nvcc()} is nvcc {version}, and the driver supports only CUDA {newest}. "
            f"Upgrade the driver, or set {settings.nvcc.variable} to an nvcc {newest}."
        )


def host_flags() -> list[str]:
    """nvcc takes one program, so a launcher such as ccache is left out."""
    if not settings.cxx_compiler():
        return []
    words = locate.cxx_compiler()
    last = max(index for index, word in enumerate(words) if shutil.which(word))
    return [f"-ccbin={words[last]}", *(f"-Xcompiler={flag}" for flag in words[last + 1 :])]


def _version_for_key() -> str:
    """Where there is no nvcc, as in a runtime image, what the last one built can still be found."""
    try:
        return locate.nvcc_version()
    except ToolchainError:
        if version := cache.read_file(*_LAST_VERSION):
            return version.decode(errors="replace")
        raise


def jobs() -> int:
    """How many builds the cores and the memory allow."""
    return max(1, min(settings.build_jobs(), _available_bytes() // BYTES_PER_BUILD))


def _take_slot() -> BaseFileLock:
    """The locks are in the cache, so that all of a host's processes share the limit."""
    prefix = f"nvcc-{cache.digest(platform.node())[:8]}"
    with FileLock(cache.lock_file(f"{prefix}-queue")):  # or a process with many builds would keep every slot
        while True:
            for index in range(jobs()):
                slot = FileLock(cache.lock_file(f"{prefix}-{index}"))
                with suppress(Timeout):
                    slot.acquire(blocking=False)
                    return slot
            time.sleep(0.1)


def _available_bytes() -> int:
    """A container's limit may be far below what the host has free."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        amounts.append(1024 * _entry(Path("/proc/meminfo"), "MemAvailable:"))
    for limit, statistics in _CGROUP_FILES:
        with suppress(OSError, ValueError):
            root = Path("/sys/fs/cgroup")
            amounts.append(int((root / limit).read_text()) - _entry(root / statistics, "(?:anon|rss)"))
    return min(amounts)


def _entry(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1] if found else "")
