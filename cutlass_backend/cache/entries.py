"""Directories that are made once, published by rename, and never changed in place."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from cutlass_backend.cache import directory, locks
from cutlass_backend.errors import BuildError, CacheError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def digest(*parts: object) -> str:
    """A key for JSON-serialisable parts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def find(section: str, key: str) -> Path | None:
    """The entry's directory, if it is there and whole. It is not pruned while this process lives."""
    with suppress(CacheError):
        if os.path.isdir(entry := directory.root() / section / key):
            locks.lease(entry)
            if is_whole(entry):
                directory.mark_used(entry)
                return entry
    return None


def keys(section: str, prefix: str) -> list[str]:
    """Those of whole entries that begin with `prefix`."""
    with suppress(CacheError, OSError):
        found = sorted((directory.root() / section).glob(f"{prefix}*"))
        return [entry.name for entry in found if directory.DRAFT not in entry.name and is_whole(entry)]
    return []


def find_or_create(section: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Calls `fill` on a private directory at most once across processes, and publishes it by rename.

    If `fill` raises BuildError, the directory stays for inspection until the next attempt.
    Raises CacheError when the cache cannot be written.
    """
    if entry := find(section, key):
        return entry
    with directory.writing(section) as parent, building(parent / key):
        if entry := find(section, key):
            return entry
        for leftover in parent.glob(f"{key}{directory.DRAFT}*"):
            directory.remove(leftover)
        entry = _create(parent / key, fill)
        locks.lease(entry)  # nobody can prune it before this, since we hold its lock
        return entry


def add(section: str, key: str, fill: Callable[[Path], None]) -> bool:
    """Creates the entry unless the cache has it, and says whether it did. Raises CacheError.

    This is for many entries at once. `find_or_create` lists the section and takes a lease for each, and both of those
    cost more with every entry.
    """
    if is_whole(entry := directory.root() / section / key):
        directory.mark_used(entry)
        return False
    with directory.writing(section), building(entry):
        if is_whole(entry):
            return False
        _create(entry, fill)
        return True


def _create(entry: Path, fill: Callable[[Path], None]) -> Path:
    # A compiler may outlive a builder that was killed, so each attempt has a directory of its own.
    draft = directory.draft_of(entry)
    draft.mkdir(0o700)
    try:
        directory.share(draft)
        fill(draft)
        _seal(draft)
    except BaseException as error:
        if not isinstance(error, BuildError):
            directory.remove(draft)
        raise
    discard(entry)
    return draft.rename(entry)


def building(entry: Path, *, wait: bool = True) -> AbstractContextManager[None]:
    """Whoever makes or removes an entry, or its drafts, holds this."""
    return locks.hold(lock_of(entry), wait=wait)


def lock_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def discard(entry: Path) -> None:
    """The name is free at once, even on NFS, where a library that is loaded somewhere cannot be deleted yet."""
    with suppress(FileNotFoundError):
        directory.remove(entry.rename(directory.draft_of(entry)))


def checksums(entry: Path) -> dict[str, str]:
    """Of each file, by its name, as the manifest has them. Empty if that is damaged or of another version."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        manifest = json.loads((entry / MANIFEST).read_bytes())
        if manifest["version"] == FORMAT_VERSION and isinstance(files := manifest["files"], dict):
            return files
    return {}


def is_whole(entry: Path) -> bool:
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
        directory.share(path)
        files[path.name] = checksum(path.read_bytes())
    (draft / MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, "files": files}, indent=2), encoding="utf-8")
    directory.share(draft / MANIFEST)
