"""Logging, which explains what the package declined to do, and warnings that appear only once."""

import logging
import sys
import warnings

from cutlass_backend import settings
from cutlass_backend.errors import CutlassBackendWarning

_logger = logging.getLogger("cutlass_backend")
_warned: set[object] = set()


def info(message: str) -> None:
    _logger.info(message)
    if settings.verbose():
        print(f"cutlass_backend: {message}", file=sys.stderr)


def warn_once(message: str, topic: object = None) -> None:
    """Warns, unless there has been a warning on this topic. The topic defaults to the message."""
    topic = topic or message
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"cutlass_backend: {message}", CutlassBackendWarning, stacklevel=2)
