"""The directories in which a program's libraries live, for both the linker and the loader."""

import os
import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from cutlass_backend.toolchain import command

_REAL_DRIVER = re.compile(r"libcuda\.so\.\d{3}")  # a stub has no release number


def program_directories(compiler: Sequence[str]) -> list[Path]:
    """For the C++ runtime, and for a driver that only LD_LIBRARY_PATH leads to, as in many containers.

    The compiler's own runtime comes first, since the one beside a conda or pyenv Python may be older.
    """
    runtime = _file_of(compiler, "libstdc++.so")
    return usable(
        [
            runtime.resolve().parent if runtime else None,
            sysconfig.get_config_var("LIBDIR"),
            *filter(_has_driver, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
        ]
    )


def usable(directories: Iterable[Path | str | None]) -> list[Path]:
    """Leaves out the driver's stubs, which would hide the driver, and names that a run path cannot hold."""
    found = dict.fromkeys(Path(directory).resolve() for directory in directories if directory)
    return [path for path in found if path.is_dir() and path.name != "stubs" and not re.search("[:\n]", str(path))]


def flags(directories: Iterable[Path]) -> list[str]:
    """`-Wl,` would split a path at its commas."""
    search = [f"-L{path}" for path in directories]
    run_path = ":".join(["$ORIGIN", *map(str, directories)])
    return [*search, "-Xlinker", "--enable-new-dtags", "-Xlinker", "-rpath", "-Xlinker", run_path]


def local_flags(compiler: Sequence[str]) -> list[str]:
    """For a program that starts on this machine, whatever its environment."""
    return flags(program_directories(compiler))


def portable_flags(compiler: Sequence[str]) -> list[str]:
    """For one that needs only libc, if the compiler has a static runtime."""
    return ["-static-libstdc++", "-static-libgcc"] if _file_of(compiler, "libstdc++.a") else local_flags(compiler)


def _file_of(compiler: Sequence[str], name: str) -> Path | None:
    path = Path(command.ask(*compiler, f"-print-file-name={name}").strip())
    return path if path.is_absolute() else None


def _has_driver(directory: str) -> bool:
    return bool(_REAL_DRIVER.match(os.path.basename(os.path.realpath(Path(directory, "libcuda.so.1")))))
