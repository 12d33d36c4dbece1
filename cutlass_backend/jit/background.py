"""Runs work that the program is likely to need, in threads that Python's exit does not wait for.

A failure is only logged: whatever needs the result repeats the work, and reports it then.
"""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError

_IN_TURN = object()  # the key of the latest thread that `in_turn` started
_threads: dict[Hashable, threading.Thread] = {}
os.register_at_fork(after_in_child=_threads.clear)


def once(topic: Hashable, work: Callable[[], object]) -> None:
    """Runs `work` once for each topic and cache."""
    with suppress(CutlassBackendError, OSError, RuntimeError):  # the last is for a thread that cannot start
        thread = _thread(work)
        if _threads.setdefault((topic, settings.cache_dir()), thread) is thread:
            thread.start()


def in_turn(work: Callable[[], object]) -> None:
    """Runs `work` after whatever this function was given before."""
    with suppress(RuntimeError):
        (thread := _thread(work, after=_threads.get(_IN_TURN))).start()
        _threads[_IN_TURN] = thread


def _thread(work: Callable[[], object], after: threading.Thread | None = None) -> threading.Thread:
    def run() -> None:
        if after:
            after.join()
        try:
            work()
        except (CutlassBackendError, OSError, RuntimeError) as error:  # no thread can start while Python exits
            log.info(f"work in the background failed: {error}")

    return threading.Thread(target=run, name="cutlass_backend_ahead", daemon=True)
