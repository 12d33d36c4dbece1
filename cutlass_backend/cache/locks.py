"""Locks between threads and processes. The kernel drops them when their holder dies, and a forked child gets none."""

import fcntl
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cutlass_backend.cache import directory
from cutlass_backend.errors import CacheError

_SECTION = "locks"
_guard = threading.RLock()  # no fork comes between opening a file and noting it here
_open_locks: dict[tuple[Path, int], int] = {}  # by path and thread
_lease_files: dict[Path, int] = {}


def _leave_locks_to_the_parent() -> None:
    """A lock lasts as long as any copy of its descriptor."""
    while _open_locks:
        os.close(_open_locks.popitem()[1])
    _guard.release()


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_leave_locks_to_the_parent)


@contextmanager
def hold(path: Path, *, wait: bool = True) -> Iterator[None]:
    """A thread may nest these, and its holder may delete the file. Raises BlockingIOError rather than wait."""
    holder = path, threading.get_ident()
    if holder in _open_locks:
        yield
        return
    while True:
        try:
            with _guard:
                file = _open_locks[holder] = _open(path)
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_at(file, path):
                yield
                return
        finally:
            with _guard:
                if holder in _open_locks:
                    os.close(_open_locks.pop(holder))


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Excludes other threads and processes, unless the cache cannot be written."""
    with ExitStack() as stack:
        with suppress(CacheError, OSError):
            stack.enter_context(hold(lock_file(name)))
        yield


def lock_file(name: str) -> Path:
    """Raises CacheError when the cache cannot be written."""
    with directory.writing(_SECTION) as parent:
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
    with _guard:
        if path not in _lease_files or not _is_at(_lease_files[path], path):
            for stale in [x for x, file in _lease_files.items() if not _is_at(file, x)]:
                os.close(_lease_files.pop(stale))
            try:
                _lease_files[path] = _open(path)
            except OSError:
                _lease_files[path] = os.open(path, os.O_RDONLY)  # enough for a lease, where only others can write
        return _lease_files[path]


def _byte_of(entry: Path) -> int:
    return zlib.crc32(os.fsencode(entry.name)) >> 1


def _open(path: Path) -> int:
    is_new = not os.path.lexists(path)
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    if is_new:
        with suppress(FileNotFoundError):
            directory.share(path)
    return file


def _is_at(file: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file), path.stat())
    except OSError:
        return False
