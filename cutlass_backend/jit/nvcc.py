"""Builds a library from one CUDA source with nvcc, a few at a time, since each takes gigabytes."""

import os
import platform
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend import settings, templates
from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import cache, command, driver, keys, locate
from cutlass_backend.jit.command import LIBRARY
from cutlass_backend.jit.inventory import KERNELS

BYTES_PER_BUILD = 5 * 2**30
# Every library holds its own CUDA runtime and template instances. Hiding them keeps two libraries from sharing one.
_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "--ptxas-options=-v", "-shared"),
    *("-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-Xlinker=--version-script=exports.map"),
)
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class NvccSources:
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
        """PTX lets later GPUs run the code, unless it uses one arch's own instructions."""
        virtual = self.target.replace("sm_", "compute_")
        codes = [self.target] if self.target.endswith("a") else [self.target, virtual]
        return {"nvcc": (*(f"-gencode=arch={virtual},code={code}" for code in codes), *_FLAGS)}

    @property
    def versions(self) -> dict[str, str]:
        return {"nvcc": locate.version_or_none(locate.nvcc_version)}

    @staticmethod
    def search_path() -> list[Path]:
        """nvcc brings the CUDA and CCCL headers that suit it."""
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
        with _slot():
            command.run([str(nvcc), "kernel.cu", "-o", LIBRARY, *self.flags["nvcc"], *paths, *host_flags()], directory)
        for link in links:
            link.unlink()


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


def jobs() -> int:
    """How many builds the cores and the memory allow."""
    return max(1, min(settings.build_jobs(), command.available_bytes() // BYTES_PER_BUILD))


@contextmanager
def _slot() -> Iterator[None]:
    """The locks are in the cache, so that all of a host's processes share the limit."""
    prefix = f"nvcc-{cache.digest(platform.node())[:8]}"
    with ExitStack() as held:
        with cache.hold(cache.lock_file(f"{prefix}-queue")):  # or a process with many builds would keep every slot
            while not any(_take(f"{prefix}-{index}", held) for index in range(jobs())):
                time.sleep(0.1)
        yield


def _take(slot: str, held: ExitStack) -> bool:
    with suppress(BlockingIOError):
        held.enter_context(cache.hold(cache.lock_file(slot), wait=False))
        return True
    return False
