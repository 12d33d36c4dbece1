"""Starts work that a build is likely to need, while the program goes on."""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError

_threads: dict[Hashable, threading.Thread] = {}
os.register_at_fork(after_in_child=_threads.clear)


def once(topic: Hashable, work: Callable[[], object]) -> None:
    """Runs `work` in a thread that Python's exit does not wait for, once for each topic and cache.

    A failure is only logged: whatever needs the result repeats the work, and reports it then.
    """

    def run() -> None:
        try:
            work()
        except (CutlassBackendError, OSError) as error:
            log.info(f"work ahead of a build failed: {error}")

    with suppress(CutlassBackendError, OSError, RuntimeError):  # the last is for a thread that cannot start
        thread = threading.Thread(target=run, name="cutlass_backend_ahead", daemon=True)
        if _threads.setdefault((topic, settings.cache_dir()), thread) is thread:
            thread.start()
