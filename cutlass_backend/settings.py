"""Every setting. Each is read from its `CUTLASS_BACKEND_*` variable when it is needed."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from cutlass_backend.errors import SettingError

T = TypeVar("T")


@dataclass(frozen=True)
class Setting(Generic[T]):
    """Calling it gives the variable's parsed value, or the default if it is unset or blank. Raises SettingError."""

    variable: str
    parse: Callable[[str], T]
    default: Callable[[], T]

    def __call__(self) -> T:
        text = os.environ.get(self.variable, "").strip()
        if not text:
            return self.default()
        try:
            return self.parse(text)
        except ValueError as error:
            raise SettingError(f"{self.variable}={text!r}: {error}") from None

    def is_set(self) -> bool:
        return bool(os.environ.get(self.variable, "").strip())


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise ValueError("expected a whole number from 1 to 1024")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("expected 0 or 1")


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _arch(text: str) -> str:
    if text.lower().replace("_", "").removeprefix("sm") != "80":
        raise ValueError("expected sm80, the only arch whose kernels run on later GPUs")
    return "sm80"


def _patterns(text: str) -> tuple[str, ...]:
    patterns = tuple(filter(None, re.split(r"[\s,;]+", text.lower())))
    if wrong := next((x for x in patterns if not re.fullmatch(r"cutlass_plugin_[\w*?]+|\*[\w*?]*", x, re.ASCII)), None):
        raise ValueError(f"{wrong!r} is neither a kernel's name nor a pattern such as *_pingpong*")
    return patterns


def _user_cache() -> Path:
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if base.startswith("~") or base == "/.cache":  # a container's user may have no home
        return Path(tempfile.gettempdir(), f"cutlass_backend-{os.geteuid()}")
    return _path(base) / "cutlass_backend"


cache_dir = Setting("CUTLASS_BACKEND_CACHE_DIR", _path, _user_cache)
candidates = Setting("CUTLASS_BACKEND_CANDIDATES", _count, lambda: 8)
build_jobs = Setting("CUTLASS_BACKEND_BUILD_JOBS", _count, lambda: min(32, len(os.sched_getaffinity(0))))
pdl = Setting("CUTLASS_BACKEND_PDL", _switch, lambda: True)
batch_invariant = Setting("CUTLASS_BACKEND_BATCH_INVARIANT", _switch, lambda: False)
c_compiler = Setting("CUTLASS_BACKEND_CC", str, lambda: os.environ.get("CC", ""))
cxx_compiler = Setting("CUTLASS_BACKEND_CXX", str, lambda: os.environ.get("CXX", ""))
stock: Setting[bool | None] = Setting("CUTLASS_BACKEND_STOCK", _switch, lambda: None)
arch: Setting[str | None] = Setting("CUTLASS_BACKEND_ARCH", _arch, lambda: None)
nvcc = Setting("CUTLASS_BACKEND_NVCC", str, str)
cutlass_dir: Setting[Path | None] = Setting("CUTLASS_BACKEND_CUTLASS_DIR", _path, lambda: None)
repro_dir: Setting[Path | None] = Setting("CUTLASS_BACKEND_REPRO_DIR", _path, lambda: None)
repro_tensors = Setting("CUTLASS_BACKEND_REPRO_TENSORS", _switch, lambda: False)
worker = Setting("CUTLASS_BACKEND_WORKER", _switch, lambda: True)
stall_seconds = Setting("CUTLASS_BACKEND_STALL_SECONDS", _count, lambda: 10)
deny: Setting[tuple[str, ...]] = Setting("CUTLASS_BACKEND_DENY", _patterns, tuple)
pins: Setting[Path | None] = Setting("CUTLASS_BACKEND_PINS", _path, lambda: None)
record: Setting[Path | None] = Setting("CUTLASS_BACKEND_RECORD", _path, lambda: None)
verbose = Setting("CUTLASS_BACKEND_VERBOSE", _switch, lambda: False)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Setting))
