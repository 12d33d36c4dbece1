"""Removes from the cache, while other processes build in it and run from it. Each function raises CacheError."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cutlass_backend.cache import directory, entries, inventory, locks
from cutlass_backend.cache.inventory import KEY, PRODUCTS, RECORD_FIELDS, RECORD_NAME, Item

_DRAFT = rf"{re.escape(directory.DRAFT)}\w{{8,16}}"
_LONGEST_WRITE_SECONDS = 3600


@dataclass
class Outcome:
    removed: list[Item] = field(default_factory=list)
    in_use: list[Item] = field(default_factory=list)


def shrink(max_size: int) -> Outcome:
    """Records are small and cost GPU time, so they go only if they alone exceed the size. Failed verdicts stay."""
    outcome, everything = Outcome(), inventory.items()
    records = [item for item in everything if item.record]
    for counted, removable in [
        (everything, [item for item in everything if not item.record]),
        (records, [item for item in records if not item.is_failed_verdict]),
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
    return [item for item in inventory.items(section) if _remove(item)]


def clear_drafts() -> int:
    """Removes what dead or failed writers left, and says how many drafts that was."""
    count = 0
    with directory.explaining():
        for section in PRODUCTS:
            for leftover in inventory.paths(section, rf"{KEY}(?:{_DRAFT}|\.lock)"):
                count += _remove_unless_building(leftover)
        for section in RECORD_FIELDS:
            for draft in inventory.paths(section, RECORD_NAME + _DRAFT):
                with suppress(FileNotFoundError):
                    if time.time() - draft.lstat().st_mtime > _LONGEST_WRITE_SECONDS:
                        draft.unlink()
                        count += 1
        for lock in inventory.paths(locks.SECTION, rf"race-{KEY}\.lock"):  # each race leaves one
            with suppress(BlockingIOError), locks.hold(lock, wait=False):
                lock.unlink()
    return count


def _remove_unless_building(leftover: Path) -> bool:
    """Whether that was a draft. A lock stays as long as its entry."""
    entry, is_draft = leftover.with_suffix(""), leftover.is_dir()
    if is_draft or not entry.exists():
        with suppress(BlockingIOError), entries.building(entry, wait=False):
            if is_draft:
                directory.remove(leftover)
            if not entry.exists():
                entries.lock_of(entry).unlink()
    return is_draft and not leftover.exists()


def _remove(item: Item) -> bool:
    """False if another process is using it."""
    with directory.explaining(), suppress(BlockingIOError):
        if item.section in PRODUCTS:
            with entries.building(item.path, wait=False), locks.unleased(item.path):
                entries.discard(item.path)
                entries.lock_of(item.path).unlink()
        elif item.record:
            item.path.unlink(missing_ok=True)
        else:
            entries.discard(item.path)
        return True
    return False
