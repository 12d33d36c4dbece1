"""Packages that only some of `bench` needs."""

import importlib
from typing import Any

from cutlass_backend.errors import UnsupportedError


def library(name: str) -> Any:
    """Raises UnsupportedError."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(f"this part of bench needs `pip install {name}`") from None
