"""Lists and prunes the cache.

The cache's directory may hold other people's files too, so ours are recognised by both name and content.
"""

import json
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutlass_backend.errors import CacheError
from cutlass_backend.jit import cache

# The sections. "verdicts" holds validation results, and "failures" the standalone folders of kernels that failed.
KERNELS, STOCK, VALIDATIONS, TUNING, FAILURES = "kernels", "stock", "verdicts", "tuning", "failures"
PRODUCTS = {KERNELS: "kernel.so", "runners": "repro", "workers": "worker"}  # each section of entries, and its main file
RECORD_FIELDS = {STOCK: {"kernel"}, TUNING: {"gpu", "problem"}, VALIDATIONS: {"kernel", "passed", "failure"}}
TUNING_VERSION = 2  # of tuning records, which the autotuner writes and standalone folders quote
SECTIONS = (*PRODUCTS, *RECORD_FIELDS, FAILURES)
KEY = "[0-9a-f]{32}"
RECORD_NAME = rf"{KEY}(?:-{KEY})?\.json"
_KERNEL_NAME = re.compile(r"cutlass_plugin_sm\w+")
_DRAFT = rf"{re.escape(cache.DRAFT)}\w{{8,16}}"
_LONGEST_WRITE_SECONDS = 3600


@dataclass(frozen=True)
class Item:
    """An entry, a failure folder, or a record with its parsed JSON."""

    path: Path
    size: int
    last_used: float
    record: dict[str, Any] | None

    @property
    def section(self) -> str:
        return self.path.parent.name

    @property
    def is_validation_failure(self) -> bool:
        return self.section == VALIDATIONS and bool(self.record and self.record["failure"])


def items(*sections: str) -> list[Item]:
    """Everything of ours in these sections, or in all, least recently used first. Raises CacheError."""
    found = []
    for section in sections or SECTIONS:
        for path in paths(section):
            with suppress(OSError):  # it was pruned just now
                status = path.lstat()
                if stat.S_ISDIR(status.st_mode) and _is_our_directory(path):
                    found.append(Item(path, size_of(path), status.st_mtime, None))
                elif stat.S_ISREG(status.st_mode) and (record := _our_record(path)):
                    found.append(Item(path, status.st_size, status.st_mtime, record))
    return sorted(found, key=lambda item: item.last_used)


def paths(section: str, pattern: str = ".*") -> Iterator[Path]:
    """The paths in a section whose names match, ours or not. Raises CacheError."""
    base = cache.root()
    try:
        names = os.listdir(base / section)
    except OSError as error:
        if not (isinstance(error, FileNotFoundError) or os.path.isfile(base / section)):
            raise CacheError(f"cannot read the cache at {base}: {error.strerror}.") from error
        names = []
    return (base / section / name for name in sorted(names) if re.fullmatch(pattern, name))


def parse_record(section: str, text: bytes | None) -> dict[str, Any] | None:
    """The parsed record, or None if the text is not a record of that section."""
    with suppress(ValueError, RecursionError):
        record = json.loads((text or b"").decode())
        if isinstance(record, dict) and record.keys() >= {"version", *RECORD_FIELDS[section]}:
            return record
    return None


def kernel_name(item: Item) -> str:
    with suppress(OSError):
        if found := _KERNEL_NAME.search((item.path / "kernel.cu").read_text(encoding="utf-8", errors="replace")):
            return found[0]
    return item.path.name


def size_of(path: Path) -> int:
    total = 0
    for file in [path, *(Path(parent, name) for parent, _, names in os.walk(path) for name in names)]:
        with suppress(OSError):
            total += status.st_size if stat.S_ISREG((status := file.lstat()).st_mode) else 0
    return total


def _is_our_directory(path: Path) -> bool:
    if path.parent.name == FAILURES:
        return bool(_KERNEL_NAME.match(path.name)) and (path / cache.MANIFEST).is_file()
    if path.parent.name not in PRODUCTS or not re.fullmatch(KEY, path.name):
        return False
    return PRODUCTS[path.parent.name] in cache.checksums(path) or cache.lock_of(path).is_file()


def _our_record(path: Path) -> dict[str, Any] | None:
    is_named_so = path.parent.name in RECORD_FIELDS and re.fullmatch(RECORD_NAME, path.name)
    return parse_record(path.parent.name, path.read_bytes()) if is_named_so else None


@dataclass
class Outcome:
    removed: list[Item] = field(default_factory=list)
    in_use: list[Item] = field(default_factory=list)


def shrink(max_size: int) -> Outcome:
    """Removes the least recently used items until the cache fits.

    Records are small and cost GPU time, so they go only if they alone exceed the size. Validation failures always stay.
    """
    outcome, everything = Outcome(), items()
    records = [item for item in everything if item.record]
    for counted, removable in [
        (everything, [item for item in everything if not item.record]),
        (records, [item for item in records if not item.is_validation_failure]),
    ]:
        excess = sum(item.size for item in counted) - max_size
        for item in removable:
            if excess <= 0:
                break
            if _remove(item):
                outcome.removed.append(item)
                excess -= item.size
            else:
                outcome.in_use.append(item)
    return outcome


def forget(section: str) -> list[Item]:
    return [item for item in items(section) if _remove(item)]


def clear_drafts() -> int:
    """Removes what dead or failed writers left, and says how many drafts that was."""
    count = 0
    with cache.explaining():
        for section in PRODUCTS:
            for leftover in paths(section, rf"{KEY}(?:{_DRAFT}|\.lock)"):
                count += _remove_unless_building(leftover)
        for section in RECORD_FIELDS:
            for draft in paths(section, RECORD_NAME + _DRAFT):
                with suppress(FileNotFoundError):
                    if time.time() - draft.lstat().st_mtime > _LONGEST_WRITE_SECONDS:
                        draft.unlink()
                        count += 1
        for lock in paths(cache.LOCKS, rf"autotune-{KEY}\.lock"):  # each autotuning run leaves one
            with suppress(BlockingIOError), cache.hold(lock, wait=False):
                lock.unlink()
    return count


def _remove_unless_building(leftover: Path) -> bool:
    """Removes a draft, or the lock of an entry that is gone. Returns True if it removed a draft."""
    entry, is_draft = leftover.with_suffix(""), leftover.is_dir()
    if is_draft or not entry.exists():
        with suppress(BlockingIOError), cache.building(entry, wait=False):
            if is_draft:
                cache.remove(leftover)
            if not entry.exists():
                cache.lock_of(entry).unlink()
    return is_draft and not leftover.exists()


def _remove(item: Item) -> bool:
    """Removes an item. Returns False if another process is using it."""
    with cache.explaining(), suppress(BlockingIOError):
        if item.section in PRODUCTS:
            with cache.building(item.path, wait=False), cache.unleased(item.path):
                cache.discard(item.path)
                cache.lock_of(item.path).unlink()
        elif item.record:
            item.path.unlink(missing_ok=True)
        else:
            cache.discard(item.path)
        return True
    return False
