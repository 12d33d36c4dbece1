"""Locks between threads and processes. The kernel drops them when their holder dies, and a forked child gets none."""

import fcntl
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cutlass_backend.cache import directory
from cutlass_backend.errors import CacheError

SECTION = "locks"
_lease_files: dict[Path, int] = {}
_opening = threading.Lock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


@contextmanager
def hold(path: Path, *, wait: bool = True) -> Iterator[None]:
    """A thread may nest these, and its holder may delete the file. Raises BlockingIOError rather than wait."""
    lock = FileLock(path, is_singleton=True, fallback_to_soft=False)  # a soft lock could outlive its holder
    try:
        held = lock.acquire(blocking=wait)
    except Timeout as error:
        raise BlockingIOError from error
    with held:
        directory.share(path)
        yield


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Excludes other threads and processes, unless the cache cannot be written."""
    with ExitStack() as stack:
        with suppress(CacheError, OSError):
            stack.enter_context(hold(lock_file(name)))
        yield


def lock_file(name: str) -> Path:
    """Raises CacheError when the cache cannot be written."""
    with directory.writing(SECTION) as parent:
        return parent / f"{name}.lock"


def lease(entry: Path) -> None:
    """Keeps other processes from pruning the entry until this one ends, so that a path once given out stays good."""
    with suppress(CacheError, OSError):
        fcntl.lockf(_lease_file(), fcntl.LOCK_SH, 1, _byte_of(entry))


@contextmanager
def unleased(entry: Path) -> Iterator[None]:
    """Holds off new leases. Raises BlockingIOError if another process has one."""
    file = _lease_file()
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(entry))
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, _byte_of(entry))


def _lease_file() -> int:
    """Each lease is a lock on one byte of it, so a thousand kernels cost one descriptor. Closing it would end all."""
    path = lock_file("leases")
    with _opening:
        if path not in _lease_files or not _is_at(_lease_files[path], path):
            for stale in [x for x, file in _lease_files.items() if not _is_at(file, x)]:
                os.close(_lease_files.pop(stale))
            try:
                _lease_files[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
                directory.share(path)
            except OSError:
                _lease_files[path] = os.open(path, os.O_RDONLY)  # enough for a lease, where only others can prune
        return _lease_files[path]


def _byte_of(entry: Path) -> int:
    return zlib.crc32(os.fsencode(entry.name)) >> 1


def _is_at(file: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file), path.stat())
    except OSError:
        return False
