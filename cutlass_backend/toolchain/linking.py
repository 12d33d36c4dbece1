"""The directories in which a program's libraries live, for both the linker and the loader."""

import os
import re
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

_REAL_DRIVER = re.compile(r"libcuda\.so\.\d{3}")  # a stub has no release number


def program_directories(compiler: Sequence[str]) -> list[Path]:
    """For the C++ runtime, and for a driver that only LD_LIBRARY_PATH leads to, as in many containers.

    The compiler's own runtime comes first, since the one beside a conda or pyenv Python may be older.
    """
    query = [*compiler, "-print-file-name=libstdc++.so"]
    runtime = Path(subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip())
    return usable(
        [
            runtime.resolve().parent if runtime.is_absolute() else None,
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


def _has_driver(directory: str) -> bool:
    return bool(_REAL_DRIVER.match(os.path.basename(os.path.realpath(Path(directory, "libcuda.so.1")))))
