"""Processes that each hold one model, so that several can compile at once and then be timed in turn.

They share the GPU, so whatever times it while others compile, autotuners included, first takes a file lock.
"""

import multiprocessing
import os
import subprocess
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import wrapt
from filelock import BaseFileLock, FileLock

from cutlass_backend import settings
from cutlass_backend.autotune import timer
from cutlass_backend.errors import CutlassBackendError

T = TypeVar("T")
_COMPILES_AT_ONCE = 3  # roughly how many processes build kernels at a time, while the others trace


class Process:
    """A new process with these environment variables, which holds the object that `make` returns."""

    def __init__(self, make: Callable[[], object], variables: dict[str, str]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with _environment(variables):  # the first job starts the process
            self.started: Future[Any] = self._pool.submit(_make, make)

    def call(self, method: Callable[..., T], *args: object) -> Future[T]:
        """Waits until the object is made, then starts one of its methods. Any error so far ends up in the future."""
        if self.started.exception():
            return self.started
        try:
            return self._pool.submit(_call, method, *args)
        except RuntimeError as error:  # the process has died
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def close_all(processes: Collection[Process]) -> None:
    """Closes them in parallel, since each takes seconds to exit."""
    with ThreadPoolExecutor(max(1, len(processes))) as pool:
        for process in processes:
            pool.submit(process.close)


def output_of(command: list[str], variables: dict[str, str] | None = None) -> str:
    child = subprocess.run(command, env=os.environ | (variables or {}), capture_output=True, text=True, check=False)
    if child.returncode:
        raise CutlassBackendError(f"a measuring process failed:\n{child.stdout}{child.stderr}")
    return child.stdout


def private_caches(root: str) -> dict[str, str]:
    """The variables that put our cache, Inductor's and Triton's under `root`."""
    variables = (settings.cache_dir.variable, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {variable: os.path.join(root, variable) for variable in variables}


def shared_cores() -> dict[str, str]:
    """Keeps Inductor to its share of the cores while others compile too. Our builds share them by themselves."""
    return {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, settings.build_jobs() // _COMPILES_AT_ONCE))}


def gpu_lock(path: str) -> BaseFileLock:
    """The lock on the GPU. From now on, our autotuner and Inductor's take it whenever they time in this process."""
    from torch._inductor.runtime.benchmarking import benchmarker  # which a cold process must not import early

    lock = FileLock(path, poll_interval=0.002)

    def locked(time: Callable[..., Any], _instance: object, args: Any, kwargs: dict[str, Any]) -> Any:
        with lock:
            return time(*args, **kwargs)

    for owner, name in [(timer, "time_rounds"), (benchmarker, "benchmark_gpu")]:
        wrapt.wrap_function_wrapper(owner, name, locked)
    return lock


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """A spawned process inherits these, and Inductor reads some of them as soon as it is imported."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


_held: object


@contextmanager
def _portable_errors() -> Iterator[None]:
    """Some of torch's errors cannot be pickled, and their messages would not reach the parent."""
    try:
        yield
    except CutlassBackendError:
        raise
    except Exception as error:
        raise CutlassBackendError(f"{type(error).__name__}: {error}") from error


def _make(make: Callable[[], object]) -> None:
    global _held
    with _portable_errors():
        _held = make()


def _call(method: Callable[..., T], *args: object) -> T:
    with _portable_errors():
        return method(_held, *args)
