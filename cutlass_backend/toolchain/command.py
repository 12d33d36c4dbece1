"""Runs a compiler, and keeps what it says."""

import errno
import os
import re
import shlex
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from cutlass_backend.errors import BuildError, CacheError, ToolchainError

LIBRARY, LOG = "kernel.so", "build.log"
_ERROR = re.compile("error|undefined reference|cannot find", re.IGNORECASE)  # a linker does not say "error"
_FULL = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))

# A child that another thread forked just now would keep the pipes open, and we would wait for it to end.
starting = threading.Lock()
os.register_at_fork(before=starting.acquire, after_in_parent=starting.release, after_in_child=starting.release)


def run(command: Sequence[str], directory: Path) -> None:
    """Raises BuildError, with the first error and the log's path, or ToolchainError or CacheError."""
    status, output = _finish(command, directory, subprocess.STDOUT)
    if status and (full := _FULL.search(output)):
        raise CacheError(
            f"a compiler cannot write to the cache at {directory.parent.parent}, or to TMPDIR: {full[0]}. "
            "Make room there, as `cutlass-backend cache prune --max-size SIZE` does."
        )
    with open(directory / LOG, "ab") as log:
        log.write(os.fsencode(f"$ {shlex.join(command)}\n{output}\n"))
    if status:
        errors = (line.strip() for line in output.splitlines() if _ERROR.search(line))
        cause = next(errors, f"the compiler exited with status {status}")
        raise BuildError(f"{cause} (log: {directory / LOG})")


def ask(*command: str) -> str:
    """What it prints, whether or not it succeeds. Raises ToolchainError."""
    return _finish(command, None, subprocess.DEVNULL)[1]


def _finish(command: Sequence[str], directory: Path | None, stderr: int) -> tuple[int, str]:
    try:
        with starting:
            process = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=stderr)
    except OSError as error:
        raise ToolchainError(f"{command[0]} does not run: {error.strerror}.") from error
    with process:
        output = process.communicate()[0]
    return process.returncode, os.fsdecode(output)  # it names files
