"""Builds kernels in the background."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from cutlass_backend import settings
from cutlass_backend.jit import build
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.spec import Family


class Builders:
    """Each thread only waits for a compiler process."""

    def __init__(self, jobs: int) -> None:
        self._pool = ThreadPoolExecutor(jobs, thread_name_prefix="cutlass_backend")
        self._latest: dict[Kernel, Future[Path]] = {}

    def start(self, kernel: Kernel, build: Callable[[Kernel], Path]) -> Future[Path]:
        """Joins a build that is under way, since a second would idle a thread on the cache's lock."""
        if kernel not in self._latest or self._latest[kernel].done():
            self._latest[kernel] = self._pool.submit(build, kernel)
        return self._latest[kernel]

    def cancel(self) -> None:
        for future in list(self._latest.values()):
            future.cancel()


def of(family: Family) -> Builders:
    """Each family has its own, so that a build of seconds never queues behind builds of minutes."""
    return _builders(family, settings.build_jobs(), os.getpid())


@cache
def _builders(family: Family, jobs: int, _pid: int) -> Builders:
    """Threads do not survive a fork, hence the pid."""
    # A build that waits in the queue can be cancelled.
    return Builders(build.nvcc_jobs() if family is Family.STOCK else jobs)
