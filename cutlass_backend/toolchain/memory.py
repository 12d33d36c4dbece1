"""How much of the host's memory is free."""

import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUP_FILES = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))


def available_bytes() -> int:
    """A container's limit may be far below what the host has free."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        amounts.append(1024 * _entry(Path("/proc/meminfo"), "MemAvailable:"))
    for limit, statistics in _CGROUP_FILES:
        with suppress(OSError, ValueError):
            root = Path("/sys/fs/cgroup")
            amounts.append(int((root / limit).read_bytes()) - _entry(root / statistics, "(?:anon|rss)"))
    return min(amounts)


def _entry(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return int(found[1] if found else "")
