"""Runs a compiler, and keeps what it says."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from cutlass_backend.errors import BuildError

LIBRARY, LOG = "kernel.so", "build.log"
_ERROR = re.compile("error|undefined reference|cannot find", re.IGNORECASE)  # a linker does not say "error"


def run(command: Sequence[str], directory: Path) -> None:
    """Raises BuildError, with the first error and the log's path."""
    result = subprocess.run(command, cwd=directory, capture_output=True, check=False)
    output = (result.stdout + result.stderr).decode(errors="replace")
    with open(directory / LOG, "a", errors="replace") as log:
        log.write(f"$ {shlex.join(command)}\n{output}\n")
    if result.returncode:
        errors = (line.strip() for line in output.splitlines() if _ERROR.search(line))
        cause = next(errors, f"the compiler exited with status {result.returncode}")
        raise BuildError(f"{cause} (log: {directory / LOG})")
