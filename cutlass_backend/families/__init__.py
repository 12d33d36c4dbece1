"""From a description to a library: what fits, in which order to try it, and how it is built.

A family is a package with `check_spec`, `check_problem`, `candidates`, `estimate_us` and `render`.
"""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from cutlass_backend import settings
from cutlass_backend.families import lean
from cutlass_backend.spec import GemmSpec, Gpu, Kernel, Problem
from cutlass_backend.toolchain import build as toolchain


def check(spec: GemmSpec, problem: Problem, gpu: Gpu) -> None:
    """Raises UnsupportedError, with the reason, unless some kernel can serve this op at this size."""
    lean.check_spec(spec, gpu.arch)
    lean.check_problem(problem)


def candidates(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int | None = None) -> list[Kernel]:
    """The kernels worth timing, most promising first. Raises UnsupportedError."""
    check(spec, problem, gpu)
    configs = lean.candidates(spec, problem, gpu, count or settings.candidates())
    return [Kernel(spec, config, gpu.arch) for config in configs]


def estimate_us(kernel: Kernel, problem: Problem, gpu: Gpu) -> float:
    return lean.estimate_us(kernel.spec, kernel.config, problem, gpu)


def render(kernel: Kernel) -> toolchain.Sources:
    """Raises UnsupportedError."""
    return lean.render(kernel)


def build(kernel: Kernel) -> Path:
    """The kernel's shared library. Raises UnsupportedError, ToolchainError, CacheError or BuildError."""
    return toolchain.build(render(kernel))


def start_builds(kernels: Iterable[Kernel]) -> dict[Kernel, Future[Path]]:
    """Builds in the background. Callers may ignore the futures: a later `build` waits on the cache's lock."""
    builders = _builders(settings.build_jobs(), os.getpid())
    return {kernel: builders.start(kernel) for kernel in dict.fromkeys(kernels)}


def cancel_builds() -> None:
    """Drops those that have not started. Python would otherwise finish them before it exits."""
    _builders(settings.build_jobs(), os.getpid()).cancel()


class _Builders:
    """Each thread only waits for a compiler process."""

    def __init__(self, jobs: int) -> None:
        self._pool = ThreadPoolExecutor(jobs, thread_name_prefix="cutlass_backend")
        self._latest: dict[Kernel, Future[Path]] = {}

    def start(self, kernel: Kernel) -> Future[Path]:
        """Joins a build that is under way, since a second would idle a thread on the cache's lock."""
        if kernel not in self._latest or self._latest[kernel].done():
            self._latest[kernel] = self._pool.submit(build, kernel)
        return self._latest[kernel]

    def cancel(self) -> None:
        for future in list(self._latest.values()):
            future.cancel()


@cache
def _builders(jobs: int, _pid: int) -> _Builders:
    """Threads do not survive a fork, hence the pid."""
    return _Builders(jobs)
