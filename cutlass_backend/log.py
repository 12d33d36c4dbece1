"""Logging, which explains what the package declined to do and what it waits for, and warnings that appear once."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf

from cutlass_backend import settings
from cutlass_backend.errors import CutlassBackendWarning

_logger = logging.getLogger("cutlass_backend")
_warned: set[object] = set()
_PATIENCE_SECONDS = 5.0
_PAUSE_SECONDS = 20.0  # waits that follow each other sooner count as one, as those of one compile do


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


class _Wait(threading.local):
    """How long this thread has waited since its last pause."""

    seconds, ended, is_explained, is_open = 0.0, -inf, False, False


_wait = _Wait()


@contextmanager
def waiting(activity: str | None) -> Iterator[None]:
    """Logs one line if the block makes a wait long. None is for a caller that shows its own progress."""
    if _wait.is_open:
        yield
        return
    start, said = time.monotonic(), threading.Event()
    if start - _wait.ended > _PAUSE_SECONDS:
        _wait.seconds, _wait.is_explained = 0.0, False

    def say() -> None:
        said.set()
        _logger.warning(f"cutlass_backend: {activity}. Results are cached, and `warm` can make them ahead of time")

    alarm = threading.Timer(_PATIENCE_SECONDS - _wait.seconds, say)
    alarm.daemon = _wait.is_open = True
    if activity and not _wait.is_explained:
        with suppress(RuntimeError):  # Python is exiting
            alarm.start()
    try:
        yield
    finally:
        alarm.cancel()
        _wait.is_open, _wait.ended = False, time.monotonic()
        _wait.seconds += (_wait.ended - start) * bool(activity)
        _wait.is_explained |= said.is_set()
