"""What a figure was measured on."""

import os
import platform
from datetime import datetime, timezone
from importlib import metadata
from typing import Any

import torch

from cutlass_backend import settings
from cutlass_backend.autotune.records import toolchain
from cutlass_backend.jit import locate

_PACKAGES = ("triton", "transformers", "timm")


def describe(gpu: str, rounds: int) -> dict[str, Any]:
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "gpu": gpu,
        "driver": locate.machine().driver,
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch_cuda": torch.version.cuda,
        **toolchain(),
        **installed,
        "rounds": rounds,
        "pdl": settings.pdl(),
        "candidates": settings.candidates(),
    }
