"""Measurements that need a process of their own."""

import os
import subprocess

from cutlass_backend import settings
from cutlass_backend.errors import CutlassBackendError


def output_of(command: list[str], variables: dict[str, str] | None = None) -> str:
    child = subprocess.run(command, env=os.environ | (variables or {}), capture_output=True, text=True, check=False)
    if child.returncode:
        raise CutlassBackendError(f"a measuring process failed:\n{child.stdout}{child.stderr}")
    return child.stdout


def private_caches(root: str) -> dict[str, str]:
    """The variables that move every cache there."""
    variables = (settings.cache_dir.variable, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {variable: os.path.join(root, variable) for variable in variables}
