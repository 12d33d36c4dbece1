"""Small files, each replaced whole. A cache that cannot be read or trusted has none."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from cutlass_backend.cache import directory, locks
from cutlass_backend.errors import CacheError


def read_file(section: str, name: str) -> bytes | None:
    with suppress(CacheError, OSError):
        path = directory.root() / section / name
        directory.mark_used(path)
        return path.read_bytes()
    return None


def read_files(section: str, pattern: str) -> Iterator[bytes]:
    """The one last written or used comes first. This does not count as a use."""
    dated = []
    with suppress(CacheError, OSError):
        for path in (directory.root() / section).glob(pattern):
            with suppress(OSError):
                dated.append((path.stat().st_mtime, path))
    for _, path in sorted(dated, reverse=True):
        with suppress(OSError):
            if text := path.read_bytes():
                yield text


def write_file(section: str, name: str, text: str) -> None:
    """Replaces a file atomically. Raises CacheError when the cache cannot be written."""
    with directory.writing(section) as parent:
        draft = directory.draft_of(parent / name)
        try:
            draft.write_text(text, encoding="utf-8")
            directory.share(draft)
            draft.replace(parent / name)
        finally:
            directory.remove(draft)


def update_file(section: str, name: str, change: Callable[[bytes | None], str]) -> None:
    """Replaces a file by `change` of its content, or of None, and loses no other update. Raises CacheError."""
    with directory.explaining(), locks.hold(locks.lock_file(f"updating-{section}")):
        write_file(section, name, change(read_file(section, name)))
