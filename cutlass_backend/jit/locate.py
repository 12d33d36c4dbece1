"""Finds this machine's compilers, headers and driver.

A function that finds a compiler or headers raises ToolchainError, with the fix, if they are missing. Nothing here
initialises CUDA, so a process stays safe to fork.
"""

import ctypes
import importlib.util
import os
import platform
import re
import shlex
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from cutlass_backend import settings, templates
from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit.command import ask

_OLDEST_NVCC = 12
_TEXT_BYTES = 96  # room for a GPU's name or a driver's version, as NVML writes them


def cutlass_headers() -> Path:
    if not (checkout := settings.cutlass_dir()):
        return _packaged_cutlass()
    for headers in (checkout / "include", checkout):
        if (headers / "cute/config.hpp").is_file():
            return headers
    raise ToolchainError(f"{settings.cutlass_dir.variable} is {checkout}, which has no include/cute/config.hpp.")


@cache
def _packaged_cutlass() -> Path:
    package = importlib.util.find_spec("cutlass_library")  # importing it would take a second
    for root in (package and package.submodule_search_locations) or ():
        if (Path(root) / "source/include/cute/config.hpp").is_file():
            return Path(root) / "source/include"
    raise ToolchainError("CUTLASS's headers are missing. Run `pip install nvidia-cutlass`.")


@cache
def cuda_headers() -> Path:
    return _nvidia_headers("cudart", "nvidia-cuda-runtime")


@cache
def cccl_headers() -> Path:
    return _nvidia_headers("cccl", "nvidia-cuda-cccl")


def _nvidia_headers(library: str, package: str) -> Path:
    if found := pathfinder.find_nvidia_header_directory(library):
        return Path(found)
    raise ToolchainError(f"The {library} headers are missing. Run `pip install {package}`, or set CUDA_HOME.")


def search_path() -> list[Path]:
    cccl = cccl_headers()  # CUTLASS spells its headers both with and without "cccl/"
    return list(dict.fromkeys([templates.ROOT, cutlass_headers(), cccl, cuda_headers(), cccl.parent]))


def include_flags() -> list[str]:
    return [f"-I{path}" for path in search_path()]


def header_versions() -> dict[str, str]:
    """The versions of CUTLASS, CCCL and CUDA, read from their headers' macros."""
    macros = {
        "cutlass": (cutlass_headers() / "cutlass/version.h", "CUTLASS_(?:MAJOR|MINOR|PATCH)"),
        "cccl": (cccl_headers() / "cuda/std/__cccl/version.h", "CCCL_VERSION"),
        "cuda": (cuda_headers() / "cuda.h", "CUDA_VERSION"),
    }
    texts = {
        name: path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        for name, (path, _) in macros.items()
    }
    return {name: ".".join(re.findall(rf"#define {macro} +(\d+)", texts[name])) for name, (_, macro) in macros.items()}


@cache
def nvrtc() -> Path:
    try:
        return Path(os.path.realpath(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or ""))
    except (pathfinder.DynamicLibNotFoundError, RuntimeError) as error:
        raise ToolchainError("NVRTC is missing. Install a CUDA build of torch, or `nvidia-cuda-nvrtc`.") from error


@cache
def nvrtc_version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(str(nvrtc())).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def nvcc() -> Path:
    """The first nvcc that is new enough: from the setting, or else from CUDA_HOME, a wheel or PATH."""
    if chosen := settings.nvcc():
        places, problem = [os.path.expanduser(chosen)], f"{settings.nvcc.variable} is {chosen!r}, which is no program."
    else:
        wheels = importlib.util.find_spec("nvidia")
        homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
        for root in (wheels and wheels.submodule_search_locations) or ():
            homes += sorted(Path(root).glob("cu[0-9]*"), reverse=True)
        places = [*(str(home / "bin/nvcc") for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
        problem = "nvcc was not found."
    found = [Path(path).absolute() for path in map(shutil.which, places) if path]
    if usable := next((path for path in found if _release_of(path)), None):
        return usable
    problem = f"{found[0]} is not nvcc {_OLDEST_NVCC} or newer." if found else problem
    raise ToolchainError(
        f"{problem} Set CUDA_HOME or {settings.nvcc.variable} to a CUDA toolkit's, "
        "or with a torch for CUDA 13, install this package's `nvcc` extra."
    )


def nvcc_version() -> str:
    return _release_of(nvcc())


def _release_of(program: Path) -> str:
    """The version of an nvcc, or an empty string if it is too old or is not nvcc."""
    found = re.search(r", V(\d+)(\.\d+\.\d+)", _version_text(str(program)))
    return found[1] + found[2] if found and int(found[1]) >= _OLDEST_NVCC else ""


def host() -> tuple[str, str | None]:
    """The CPU architecture and glibc version, which decide whether a binary from another machine runs here."""
    return platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")


def c_compiler() -> list[str]:
    """The C compiler's command, which may have several words, as in `ccache gcc`."""
    return _compiler("C", settings.c_compiler, ["cc", "gcc", "clang"])


def cxx_compiler() -> list[str]:
    return _compiler("C++", settings.cxx_compiler, ["c++", "g++", "clang++"])


def _compiler(language: str, setting: settings.Setting[str], usual: list[str]) -> list[str]:
    chosen = setting()
    for command in [chosen] if chosen else usual:
        try:
            words = [command] if shutil.which(command) else shlex.split(command)
        except ValueError:
            continue
        if words and (program := shutil.which(words[0])):
            return [os.path.abspath(program), *words[1:]]
    problem = f"The {language} compiler {chosen!r} was not found" if chosen else f"No {language} compiler was found"
    raise ToolchainError(f"{problem}. Install {usual[1]}, or set {setting.variable}.")


def compiler_version(*command: str) -> str:
    return _version_text(*command).partition("\n")[0]


@cache
def _version_text(*command: str) -> str:
    return ask(*command, "--version")


def version_or_none(version: Callable[[], str]) -> str:
    """A compiler's version for a report. The compiler may be missing, since a cached kernel needs none."""
    try:
        return version()
    except ToolchainError:
        return "none"


class Machine(NamedTuple):
    """The name of the first GPU and the driver's version. Both are None where there is no driver."""

    gpu: str | None = None
    driver: str | None = None


@cache
def machine() -> Machine:
    """Asks both NVML and libcuda, since a container may lack NVML, or bring a libcuda newer than its host's driver."""
    gpu, release = _ask_nvml()
    return Machine(gpu, " with libcuda ".join(dict.fromkeys(filter(None, [release, _libcuda_release()]))) or None)


def _libcuda_release() -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")
        found = re.search(rb"/libcuda\.so\.(\d{3}[.\d]*)", Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    return found[1].decode() if found else None


def _ask_nvml() -> Machine:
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


@cache
def cuda_major() -> int | None:
    """The major version of the newest CUDA that the driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None
