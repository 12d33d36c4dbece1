"""Runs compilers as child processes, works out their link flags, and measures the memory that they can use."""

import errno
import os
import re
import shlex
import subprocess
import sysconfig
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cutlass_backend.errors import BuildError, CacheError, ToolchainError

LIBRARY, LOG = "kernel.so", "build.log"
_ERROR = re.compile("error|undefined reference|cannot find", re.IGNORECASE)  # a linker does not say "error"
_FULL = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))
_REAL_DRIVER = re.compile(r"libcuda\.so\.\d{3}")  # a stub has no release number
_CGROUP_FILES = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))

# Held while starting a child. A process that another thread forked meanwhile would keep the child's pipes open.
starting = threading.Lock()
os.register_at_fork(before=starting.acquire, after_in_parent=starting.release, after_in_child=starting.release)


def run(command: Sequence[str], directory: Path) -> None:
    """Runs a compiler and logs its output. Raises BuildError with its first error, ToolchainError or CacheError."""
    status, output = _finish(command, directory, subprocess.STDOUT)
    if status and (full := _FULL.search(output)):
        raise CacheError(
            f"a compiler cannot write to the cache at {directory.parent.parent}, or to TMPDIR: {full[0]}. "
            "Make room there, as `cutlass-backend cache prune --max-size SIZE` does."
        )
    record(command, output, directory)
    if status:
        errors = (line.strip() for line in output.splitlines() if _ERROR.search(line))
        cause = next(errors, f"the compiler exited with status {status}")
        raise BuildError(f"{cause} (log: {directory / LOG})")


def record(command: Sequence[str], output: str, directory: Path) -> None:
    """Adds a command and its output to the directory's log."""
    with open(directory / LOG, "ab") as log:
        log.write(os.fsencode(f"$ {shlex.join(command)}\n{output}\n"))


def ask(*command: str) -> str:
    """Returns what a command prints, whether or not it succeeds. Raises ToolchainError."""
    return _finish(command, None, subprocess.DEVNULL)[1]


def _finish(command: Sequence[str], directory: Path | None, stderr: int) -> tuple[int, str]:
    try:
        with starting:
            process = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=stderr)
    except OSError as error:
        raise ToolchainError(f"{command[0]} does not run: {error.strerror}.") from error
    with process:
        output = process.communicate()[0]
    return process.returncode, os.fsdecode(output)  # the output may name files


def program_directories(compiler: Sequence[str]) -> list[Path]:
    """A program's run path: the C++ runtime, and a driver that only LD_LIBRARY_PATH leads to, as in containers.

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
    """Link flags for a run path. They use `-Xlinker`, since `-Wl,` would split a path at its commas."""
    search = [f"-L{path}" for path in directories]
    run_path = ":".join(["$ORIGIN", *map(str, directories)])
    return [*search, "-Xlinker", "--enable-new-dtags", "-Xlinker", "-rpath", "-Xlinker", run_path]


def local_flags(compiler: Sequence[str]) -> list[str]:
    """Link flags for a program that starts on this machine, whatever its environment."""
    return flags(program_directories(compiler))


def portable_flags(compiler: Sequence[str]) -> list[str]:
    """Link flags for a program that needs only libc, if the compiler has a static runtime."""
    return ["-static-libstdc++", "-static-libgcc"] if _file_of(compiler, "libstdc++.a") else local_flags(compiler)


def _file_of(compiler: Sequence[str], name: str) -> Path | None:
    path = Path(ask(*compiler, f"-print-file-name={name}").strip())
    return path if path.is_absolute() else None


def _has_driver(directory: str) -> bool:
    return bool(_REAL_DRIVER.match(os.path.basename(os.path.realpath(Path(directory, "libcuda.so.1")))))


def available_bytes() -> int:
    """Free host memory, within any container's limit, which may be far below what the host has."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        amounts.append(1024 * _entry(Path("/proc/meminfo"), "MemAvailable:"))
    for limit, statistics in _CGROUP_FILES:
        with suppress(OSError, ValueError):
            root = Path("/sys/fs/cgroup")
            amounts.append(int((root / limit).read_bytes()) - _entry(root / statistics, "(?:anon|rss)"))
    return min(amounts)


def _entry(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return int(found[1] if found else "")
