"""Where the cache is, and who may use it. It holds code that gets loaded, so the default one is private."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cutlass_backend import settings
from cutlass_backend.errors import CacheError

DRAFT = ".draft-"
_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK)
_PRIVATE = 0o700


def root() -> Path:
    """It need not exist. Raises CacheError for a default cache in which another user could have put code."""
    path = settings.cache_dir()
    if not os.environ.get(settings.cache_dir.variable, "").strip():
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
    """The section's directory. An OSError in the block becomes a CacheError."""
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
    """Whether it was this call that made the directory."""
    try:
        path.mkdir(_PRIVATE)
    except OSError:
        if path.is_dir():
            return False
        raise
    return True


def share(path: Path) -> None:
    """The cache's own directory decides who gets in, and whether its group may write. The umask has no say."""
    base, status = settings.cache_dir().stat(), path.stat()
    is_directory = stat.S_ISDIR(status.st_mode)
    mode = 0o755 if is_directory or status.st_mode & stat.S_IXUSR else 0o644
    with suppress(PermissionError):  # we are not in that group, or the file system has no such thing
        if base.st_mode & stat.S_IWGRP:
            os.chown(path, -1, base.st_gid)
            mode |= stat.S_IWGRP | (stat.S_ISGID if is_directory else 0)
    with suppress(PermissionError):
        path.chmod(mode)


def draft_of(path: Path) -> Path:
    """A name beside `path` that nobody else uses."""
    return path.with_name(f"{path.name}{DRAFT}{os.urandom(8).hex()}")


def remove(path: Path) -> None:
    """As much as can be removed, without following a link."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def section(name: str) -> Path:
    """Its directory, made if need be. Raises CacheError when the cache cannot be written."""
    check_writable(name)
    return root() / name


def check_writable(section: str) -> None:
    """Raises CacheError when the cache cannot be written."""
    with writing(section) as parent, tempfile.TemporaryFile(dir=parent, buffering=0) as probe:
        probe.write(b"a full disk still takes an empty file")


def is_read_only() -> bool:
    base = root()
    return os.access(base, os.R_OK | os.X_OK) and base.is_dir() and not os.access(base, os.W_OK)
