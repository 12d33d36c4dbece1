"""A tuning record: the times of one GEMM's choices, as a JSON file in the cache."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache as memoize
from math import inf
from pathlib import Path
from typing import Any

import torch

from cutlass_backend import __version__, log, settings, templates
from cutlass_backend.autotune import pins, timer
from cutlass_backend.errors import CacheError, ToolchainError, TuningError
from cutlass_backend.jit import cache, locate
from cutlass_backend.jit.inventory import TUNING, TUNING_VERSION
from cutlass_backend.kernels import Plan
from cutlass_backend.runtime.device import is_in_use, returning_memory
from cutlass_backend.spec import Problem
from cutlass_backend.spec.functions import FUNCTIONS

_unsaved: dict[tuple[Path, str], str] = {}  # what a read-only or full cache refused, so that this process times it once


def fingerprint() -> str:
    """A digest that changes whenever a choice in Inductor's cache may have gone stale. Raises SettingError."""
    choices = [settings.candidates(), settings.pdl(), settings.stock(), settings.arch(), settings.batch_invariant()]
    pinned = [(pin.shapes, pin.choice) for pin in pins.load()]
    return cache.digest(locate.machine().driver, toolchain(), choices, sorted(settings.deny()), pinned)[:12]


def toolchain() -> dict[str, str]:
    """The versions that decide a kernel's device code. cc and nvcc are left out, since a deployment may lack them."""
    return _toolchain(settings.cutlass_dir())


@memoize
def _toolchain(_cutlass_dir: Path | None) -> dict[str, str]:
    sources = sorted(path for path in templates.ROOT.rglob("*") if path.suffix in (".h", ".cuh", ".jinja"))
    digest = hashlib.sha256(b"".join([*(path.read_bytes() for path in sources), repr(FUNCTIONS).encode()])).hexdigest()[
        :12
    ]
    versions = {"cutlass_backend": __version__, "templates": digest, "torch": str(torch.__version__)}
    with suppress(ToolchainError, OSError):
        versions["nvrtc"] = locate.nvrtc_version()
    with suppress(ToolchainError, OSError):
        versions |= locate.header_versions()
    return versions


class Record:
    """`choices` are in the order that breaks ties. `operands` says what their names and the problem do not."""

    def __init__(self, problem: Problem, choices: Sequence[str], device: torch.device, operands: str = "") -> None:
        self._choices, self._device = list(choices), device
        self._header: dict[str, Any] = {
            "version": TUNING_VERSION,
            "gpu": torch.cuda.get_device_name(device),
            "driver": locate.machine().driver,
            "toolchain": toolchain(),
            "pdl": settings.pdl(),
            "problem": str(problem),
            "operands": operands,
        }
        self._key = cache.digest(self._header, self._choices)
        self._file = f"{self._key}.json"

    def load(self) -> list[float] | None:
        """Microseconds for each choice, or inf for one that cannot run. A damaged record is a miss."""
        text = _unsaved.get((settings.cache_dir(), self._file)) or cache.read_file(TUNING, self._file)
        try:
            stored = json.loads(text or "")
            times = [stored["us"][name] for name in self._choices]
            is_sound = any(times) and all(time is None or 0 < time < 1e12 for time in times)
            return [float(time or inf) for time in times] if stored["version"] == TUNING_VERSION and is_sound else None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def save(self, times: Sequence[float], plans: Mapping[str, Plan]) -> None:
        """`plans` says what the names of our own choices stand for."""
        us = dict(zip(self._choices, times, strict=True))
        record = {
            **self._header,
            "winner": timer.fastest(us),
            "us": {name: time if time < inf else None for name, time in us.items()},
            "plans": {name: plan.to_json() for name, plan in plans.items()},
        }
        text = json.dumps(record, indent=2)
        try:
            cache.write_file(TUNING, self._file, text)
        except CacheError as error:
            _unsaved[settings.cache_dir(), self._file] = text
            log.warn_once(f"tuning results are not being saved: {error}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other threads from timing anything, and other processes from timing this. Load it again inside.

        Work in flight ends first: a collective in it could be waiting for a rank that waits for the lock.
        The memory that timing takes is given back. Raises TuningError if there is too little.
        """
        if is_in_use(self._device):
            torch.cuda.current_stream(self._device).synchronize()
        try:
            with timer.alone(), cache.locked(f"autotune-{self._key}"), returning_memory(self._device):
                yield
        except torch.OutOfMemoryError:
            raise TuningError("there is too little free GPU memory") from None
