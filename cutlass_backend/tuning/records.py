"""Remembers the times of a race, as one JSON file in the cache."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache as memoize
from typing import Any

import torch

from cutlass_backend import __version__, cache, driver, log, settings, templates
from cutlass_backend.errors import CacheError
from cutlass_backend.races import CACHE_SECTION, FORMAT_VERSION
from cutlass_backend.spec import Plan, Problem


def fingerprint() -> str:
    """Changes when a remembered choice may have gone stale."""
    choices = settings.candidates(), settings.pdl(), settings.stock(), settings.arch(), str(settings.cutlass_dir())
    return cache.digest(__version__, _templates_digest(), *choices)[:12]


@memoize
def _templates_digest() -> str:
    sources = sorted(path for path in templates.ROOT.rglob("*") if path.suffix in (".h", ".cuh", ".jinja"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class Record:
    def __init__(self, problem: Problem, contenders: Sequence[str], device: torch.device) -> None:
        self._contenders = list(contenders)
        self._header: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "gpu": torch.cuda.get_device_name(device),
            "torch": str(torch.__version__),
            "fingerprint": fingerprint(),
            "problem": str(problem),
        }
        self._file = f"{cache.digest(self._header, self._contenders)}.json"

    def load(self) -> list[float] | None:
        """Microseconds for each contender. A damaged record is a miss."""
        try:
            stored = json.loads(cache.read_file(CACHE_SECTION, self._file) or b"")
            times = [float(stored["us"][name]) for name in self._contenders]
            return times if stored["version"] == FORMAT_VERSION and all(0 < time < 1e12 for time in times) else None
        except (ValueError, LookupError, TypeError, OverflowError):
            return None

    def save(self, times: Sequence[float], plans: Mapping[str, Plan]) -> None:
        """`plans` says what our contenders' names stand for."""
        record = {
            **self._header,
            "driver": driver.machine().driver,
            "us": dict(zip(self._contenders, times, strict=True)),
            "plans": {name: plan.to_json() for name, plan in plans.items()},
        }
        try:
            cache.write_file(CACHE_SECTION, self._file, json.dumps(record, indent=2))
        except CacheError as error:
            log.warn_once(f"tuning results are not being saved: {error}")
