"""Limits how many compilers run at once among all the processes of a host that use one cache.

A slot is a lock on a file in the cache, so a process that is killed leaves none taken.
"""

import math
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from cutlass_backend import log
from cutlass_backend.jit import cache

_POLL_SECONDS = 0.05

_turns: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_turns.clear)


@contextmanager
def hold(
    compiler: str, count: Callable[[], int], *, group: object = None, patience: float = math.inf
) -> Iterator[None]:
    """Waits for one of the compiler's `count()` slots, or for `patience` seconds. Each group has slots of its own.

    Raises CacheError or OSError.
    """
    prefix, deadline = f"{compiler}-{cache.digest(platform.node(), group)[:8]}", time.monotonic() + patience
    with ExitStack() as held:
        # Each process queues with one thread at a time, or one with many builds would keep every slot.
        with _turns.setdefault(prefix, threading.Lock()), ExitStack() as queued:
            _take_any(lambda: [f"{prefix}-queue"], queued, deadline)
            if not _take_any(lambda: [f"{prefix}-{index}" for index in range(count())], held, deadline):
                log.info(f"no slot for {compiler} came free in {patience:.0f} s, so a build goes ahead without one")
        yield


def _take_any(names: Callable[[], Sequence[str]], held: ExitStack, deadline: float) -> bool:
    while True:
        for name in names():
            with suppress(BlockingIOError):
                held.enter_context(cache.hold(cache.lock_file(name), wait=False))
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
