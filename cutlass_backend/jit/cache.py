"""A content-addressed store, safe to share between threads, processes and the users of one group.

The cache has one directory per section, such as `kernels` or `tuning`. A section holds entries or single files. An
entry is a directory named by its key, with a manifest of checksums. Both are written under a temporary name, as a
draft, and published by a rename. A process holds a lease on each entry that it uses, which keeps it from being pruned.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cutlass_backend import settings
from cutlass_backend.errors import BuildError, CacheError

FORMAT_VERSION = 1  # of an entry's manifest
MANIFEST = "manifest.json"
LOCKS = "locks"  # the section of lock files
DRAFT = ".draft-"
_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK)
_PRIVATE = 0o700

_lease_files: dict[Path, int] = {}
_opening = threading.Lock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


# The directory and its permissions


def root() -> Path:
    """The cache's directory, which need not exist. Raises CacheError for a default one that others can write to."""
    path = settings.cache_dir()
    if not settings.cache_dir.is_set():
        with suppress(OSError):
            _keep_private(path)
    return path


def _keep_private(path: Path) -> None:
    status, variable = path.stat(), settings.cache_dir.variable
    if status.st_uid != os.geteuid() or path.lstat().st_uid not in (0, os.geteuid()):
        raise CacheError(
            f"the cache at {path} belongs to another user, and holds code that gets loaded. "
            f"Set {variable} to a directory of your own, or to this one if you trust its owner."
        )
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise CacheError(
            f"other users can write to the cache at {path}, which holds code that gets loaded. "
            f"Delete it, or set {variable} to it if it is shared on purpose."
        )
    if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o077:
        path.chmod(status.st_mode & _PRIVATE)


@contextmanager
def writing(section: str) -> Iterator[Path]:
    """Creates the section's directory and yields it. An OSError in the block becomes a CacheError."""
    base = root()
    with explaining():
        if not base.is_dir():
            for missing in reversed([path for path in (base, *base.parents) if not path.is_dir()]):
                if _make(missing):
                    missing.chmod(_PRIVATE)
            root()  # another user may have been quicker
        if _make(base / section):
            share(base / section)
        yield base / section


@contextmanager
def explaining() -> Iterator[None]:
    """Turns an OSError into a CacheError that says what to do."""
    try:
        yield
    except OSError as error:
        base, variable = settings.cache_dir(), settings.cache_dir.variable
        fix = f"Set {variable} to a writable directory."
        if error.errno in _READ_ONLY and os.path.isdir(base):
            fix = f"Set {variable} to a writable directory, or fill this one beforehand with `cutlass-backend warm`."
        if error.errno in _FULL:
            fix = f"Make room with `cutlass-backend cache prune --max-size SIZE`, or set {variable} to another disk."
        if error.errno in _NO_LOCKS:
            fix = f"Set {variable} to a file system that supports flock."
        cause = error.strerror or error
        raise CacheError(f"cannot write to the cache at {base}: {cause}. {fix}") from error


def _make(path: Path) -> bool:
    """Makes a directory. Returns False if it already existed."""
    try:
        path.mkdir(_PRIVATE)
    except OSError:
        if path.is_dir():
            return False
        raise
    return True


def share(path: Path) -> None:
    """Sets a new file's mode, ignoring the umask. It is group-writable if the cache's own directory is."""
    base, status = settings.cache_dir().stat(), path.stat()
    is_directory = stat.S_ISDIR(status.st_mode)
    mode = 0o755 if is_directory or status.st_mode & stat.S_IXUSR else 0o644
    with suppress(PermissionError):  # we are not in that group, or the file system has no groups
        if base.st_mode & stat.S_IWGRP:
            os.chown(path, -1, base.st_gid)
            mode |= stat.S_IWGRP | (stat.S_ISGID if is_directory else 0)
    with suppress(PermissionError):
        path.chmod(mode)


def draft_of(path: Path) -> Path:
    """A unique temporary name beside `path`."""
    return path.with_name(f"{path.name}{DRAFT}{os.urandom(8).hex()}")


def remove(path: Path) -> None:
    """Removes as much of a file or tree as it can, without following links."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def section(name: str) -> Path:
    """The section's directory, made if need be. Raises CacheError when the cache cannot be written."""
    check_writable(name)
    return root() / name


def check_writable(section: str) -> None:
    """Raises CacheError when the cache cannot be written."""
    with writing(section) as parent, tempfile.TemporaryFile(dir=parent, buffering=0) as probe:
        probe.write(b"a full disk still takes an empty file")


def is_read_only() -> bool:
    base = root()
    return os.access(base, os.R_OK | os.X_OK) and base.is_dir() and not os.access(base, os.W_OK)


# Locks and leases


@contextmanager
def hold(path: Path, *, wait: bool = True) -> Iterator[None]:
    """A reentrant file lock, whose holder may delete the file. Without `wait`, raises BlockingIOError if taken."""
    lock = FileLock(path, is_singleton=True, fallback_to_soft=False)  # a soft lock could outlive its holder
    try:
        held = lock.acquire(blocking=wait)
    except Timeout as error:
        raise BlockingIOError from error
    with held:
        share(path)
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
    with writing(LOCKS) as parent:
        return parent / f"{name}.lock"


def lease(entry: Path) -> None:
    """Keeps other processes from pruning the entry until this one exits, so that a returned path stays valid."""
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
    """A lease locks one byte of this file, so all leases cost one descriptor. Closing it would release them all."""
    path = lock_file("leases")
    with _opening:
        if path not in _lease_files or not _is_at(_lease_files[path], path):
            for stale in [x for x, file in _lease_files.items() if not _is_at(file, x)]:
                os.close(_lease_files.pop(stale))
            try:
                _lease_files[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
                share(path)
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


# Entries


def digest(*parts: object) -> str:
    """A key for JSON-serialisable parts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def find(section: str, key: str) -> Path | None:
    """The entry's directory, if it exists and is intact. It is not pruned while this process lives."""
    with suppress(CacheError):
        if os.path.isdir(entry := root() / section / key):
            lease(entry)
            if is_intact(entry):
                mark_used(entry)
                return entry
    return None


def keys(section: str, prefix: str) -> list[str]:
    """The keys of intact entries that begin with `prefix`."""
    with suppress(CacheError, OSError):
        found = sorted((root() / section).glob(f"{prefix}*"))
        return [entry.name for entry in found if DRAFT not in entry.name and is_intact(entry)]
    return []


def is_empty(section: str) -> bool:
    """Whether the section has no entry, drafts and locks aside. Raises CacheError."""
    return all("." in path.name for path in (root() / section).glob("*"))


def find_or_create(section: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Calls `fill` on a private directory at most once across processes, and publishes it by rename.

    If `fill` raises BuildError, the directory stays for inspection until the next attempt.
    Raises CacheError when the cache cannot be written.
    """
    if entry := find(section, key):
        return entry
    with writing(section) as parent, building(parent / key):
        if entry := find(section, key):
            return entry
        for leftover in parent.glob(f"{key}{DRAFT}*"):
            remove(leftover)
        entry = _create(parent / key, fill)
        lease(entry)  # nobody can prune it before this, since we hold its lock
        return entry


def add(section: str, key: str, fill: Callable[[Path], None]) -> bool:
    """Creates the entry unless the cache has it, and says whether it did. Raises CacheError.

    This is for many entries at once. `find_or_create` lists the section and takes a lease for each, and both of those
    cost more with every entry.
    """
    if is_intact(entry := root() / section / key):
        mark_used(entry)
        return False
    with writing(section), building(entry):
        if is_intact(entry):
            return False
        _create(entry, fill)
        return True


def _create(entry: Path, fill: Callable[[Path], None]) -> Path:
    # A compiler may outlive a builder that was killed, so each attempt has a directory of its own.
    draft = draft_of(entry)
    draft.mkdir(0o700)
    try:
        share(draft)
        fill(draft)
        _seal(draft)
    except BaseException as error:
        if not isinstance(error, BuildError):
            remove(draft)
        raise
    discard(entry)
    return draft.rename(entry)


def building(entry: Path, *, wait: bool = True) -> AbstractContextManager[None]:
    """The lock that must be held to make or remove an entry or its drafts."""
    return hold(lock_of(entry), wait=wait)


def lock_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def discard(entry: Path) -> None:
    """Renames an entry and then removes it. That frees its name even on NFS, which keeps a library that is loaded."""
    with suppress(FileNotFoundError):
        remove(entry.rename(draft_of(entry)))


def checksums(entry: Path) -> dict[str, str]:
    """Each file's checksum, from the entry's manifest. Empty if the manifest is damaged or of another version."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        manifest = json.loads((entry / MANIFEST).read_bytes())
        if manifest["version"] == FORMAT_VERSION and isinstance(files := manifest["files"], dict):
            return files
    return {}


def is_intact(entry: Path) -> bool:
    files = checksums(entry)
    try:
        return bool(files) and all(
            "/" not in name and checksum((entry / name).read_bytes()) == x for name, x in files.items()
        )
    except (OSError, ValueError):
        return False


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _seal(draft: Path) -> None:
    files = {}
    for path in sorted(draft.iterdir()):
        share(path)
        files[path.name] = checksum(path.read_bytes())
    (draft / MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, "files": files}, indent=2), encoding="utf-8")
    share(draft / MANIFEST)


# Single files


def read_file(section: str, name: str) -> bytes | None:
    with suppress(CacheError, OSError):
        path = root() / section / name
        mark_used(path)
        return path.read_bytes()
    return None


def read_files(section: str, pattern: str) -> Iterator[bytes]:
    """The contents of matching files, most recently used first. Reading them this way does not mark them as used."""
    dated = []
    with suppress(CacheError, OSError):
        for path in (root() / section).glob(pattern):
            with suppress(OSError):
                dated.append((path.stat().st_mtime, path))
    for _, path in sorted(dated, reverse=True):
        with suppress(OSError):
            if text := path.read_bytes():
                yield text


def write_file(section: str, name: str, text: str) -> None:
    """Replaces a file atomically. Raises CacheError when the cache cannot be written."""
    with writing(section) as parent:
        draft = draft_of(parent / name)
        try:
            draft.write_text(text, encoding="utf-8")
            share(draft)
            draft.replace(parent / name)
        finally:
            remove(draft)


def update_file(section: str, name: str, change: Callable[[bytes | None], str]) -> None:
    """Replaces a file by `change(content)` under a lock. A missing file's content is None. Raises CacheError."""
    with explaining(), hold(lock_file(f"updating-{section}")):
        write_file(section, name, change(read_file(section, name)))
