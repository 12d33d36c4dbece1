"""A content-addressed store of directories, safe to share between threads and processes."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from cutlass_backend import settings
from cutlass_backend.errors import CacheError

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


def digest(*parts: object) -> str:
    """A key for JSON-serialisable parts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def find(section: str, key: str) -> Path | None:
    """The entry's directory, if it is there and whole."""
    entry = settings.cache_dir() / section / key
    try:
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        files = manifest["files"]
        whole = (
            manifest["version"] == FORMAT_VERSION
            and files
            and all(_checksum(entry / name) == checksum for name, checksum in files.items())
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return entry if whole else None


def find_or_create(section: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Calls `fill` on a private directory at most once across processes, and publishes it by rename.

    If `fill` raises, the directory stays for inspection until the next attempt.
    Raises CacheError when the cache cannot be written.
    """
    if entry := find(section, key):
        return entry
    with _writing(section) as parent, FileLock(parent / f"{key}.lock"):
        if entry := find(section, key):
            return entry
        # A compiler may outlive a builder that was killed, so each attempt has a directory of its own.
        for leftover in parent.glob(f"{key}.draft-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{key}.draft-", dir=parent))
        draft.chmod(parent.stat().st_mode)
        fill(draft)
        files = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
        (draft / _MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, "files": files}, indent=2))
        shutil.rmtree(parent / key, ignore_errors=True)
        return draft.rename(parent / key)


def read_file(section: str, name: str) -> bytes | None:
    try:
        return (settings.cache_dir() / section / name).read_bytes()
    except OSError:
        return None


def read_files(section: str, pattern: str) -> Iterator[bytes]:
    """The latest first."""
    dated = []
    for path in (settings.cache_dir() / section).glob(pattern):
        with suppress(OSError):
            dated.append((path.stat().st_mtime, path.name))
    return filter(None, (read_file(section, name) for _, name in sorted(dated, reverse=True)))


def write_file(section: str, name: str, text: str) -> None:
    """Replaces a file atomically. Raises CacheError when the cache cannot be written."""
    with _writing(section) as parent:
        draft = parent / f"{name}.draft-{os.urandom(8).hex()}"
        draft.write_text(text)
        draft.replace(parent / name)


def lock_file(name: str) -> Path:
    """Raises CacheError when the cache cannot be written."""
    with _writing("locks") as parent:
        return parent / f"{name}.lock"


def check_writable(section: str) -> None:
    with _writing(section) as parent:
        tempfile.TemporaryFile(dir=parent).close()


@contextmanager
def _writing(section: str) -> Iterator[Path]:
    root = settings.cache_dir()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that gets loaded
        (root / section).mkdir(exist_ok=True)
        yield root / section
    except OSError as error:
        raise CacheError(
            f"cannot write to the cache at {root}: {error.strerror or error}. "
            f"Set {settings.cache_dir.variable} to a writable directory."
        ) from error


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
