"""Finds compilers and headers. Each function raises ToolchainError, with the fix, if its part is missing."""

import ctypes
import importlib.util
import os
import shlex
import shutil
from functools import cache
from pathlib import Path

from cuda import pathfinder

from cutlass_backend import settings
from cutlass_backend.errors import ToolchainError


@cache
def cutlass_headers() -> Path:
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


def c_compiler() -> list[str]:
    """The command, which may have several words, as in `ccache gcc`."""
    chosen = settings.c_compiler()
    for command in [chosen] if chosen else ["cc", "gcc", "clang"]:
        try:
            words = [command] if shutil.which(command) else shlex.split(command)
        except ValueError:
            continue
        if words and (program := shutil.which(words[0])):
            return [os.path.abspath(program), *words[1:]]
    problem = f"The C compiler {chosen!r} was not found" if chosen else "No C compiler was found"
    raise ToolchainError(f"{problem}. Install gcc, or set {settings.c_compiler.variable}.")
