"""The GEMMs that a program gave us, as lines of JSON in the file that CUTLASS_BACKEND_RECORD names."""

from __future__ import annotations

import fcntl
import json
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutlass_backend import log, settings
from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.runtime.operands import Strides
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.shapes import MAX_ELEMENTS, parse_shape
from cutlass_backend.spec.tags import Tag, quoted

FORMAT_VERSION = 1
_recorded: set[tuple[Path, Hashable]] = set()


class Way(Tag):
    """How a GEMM reached us."""

    EAGER = "eager"
    STATIC = "static"
    SYMBOLIC = "symbolic"
    UNFUSED = "unfused"  # a GEMM without its epilogue, which is one of a fused GEMM's choices


@dataclass(frozen=True)
class Job:
    """One GEMM to tune."""

    way: Way
    spec: GemmSpec
    problems: tuple[Problem, ...]  # one, or for a symbolic M the upper end of each range
    with_aten: bool = False
    is_deterministic: bool = False
    strides: Strides = ()
    is_batch_invariant: bool = field(default_factory=settings.batch_invariant)

    def dumps(self) -> str:
        return json.dumps(
            {
                "version": FORMAT_VERSION,
                "way": self.way,
                "shapes": list(map(str, self.problems)),
                "aten": self.with_aten,
                "deterministic": self.is_deterministic,
                "strides": self.strides,
                **({"batch_invariant": True} if self.is_batch_invariant else {}),
                "spec": self.spec.to_json(),
            }
        )

    @staticmethod
    def loads(line: str) -> Job:
        """Raises SpecError."""
        try:
            return _from_json(json.loads(line))
        except SpecError:
            raise
        except KeyError as error:
            raise SpecError(f"it has no {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise SpecError(f"it is not a line that {settings.record.variable} writes") from None


def _from_json(data: dict[str, Any]) -> Job:
    if data["version"] != FORMAT_VERSION:
        raise SpecError(f"this release reads runs of version {FORMAT_VERSION}, not {quoted(data['version'])}")
    way, spec = Way(data["way"]), GemmSpec.from_json(data["spec"])
    problems, strides = tuple(sorted(map(parse_shape, data["shapes"]))), tuple(map(tuple, data["strides"]))
    if not problems or (len(problems) > 1 and way is not Way.SYMBOLIC):
        raise SpecError(f"it has {len(problems)} shapes")
    are_whole = all(type(x) is int and 0 <= x <= MAX_ELEMENTS for each in strides for x in each)
    ranks = [2 + spec.batched, 2 + (spec.batched or spec.grouped)]
    if strides and not (are_whole and list(map(len, strides)) == ranks):
        raise SpecError(f"{quoted(data['strides'])} are not the strides of a and b")
    data = {"batch_invariant": False} | data
    for switch in ("aten", "deterministic", "batch_invariant"):
        require_type(switch, data[switch], bool)
    return Job(way, spec, problems, data["aten"], data["deterministic"], strides, data["batch_invariant"])


def record(job: Job, topic: Hashable = None) -> None:
    """Appends a job to the recorded run, once for each topic. The topic is the job itself by default."""
    if not (path := settings.record()) or (key := (path, topic or job)) in _recorded:
        return
    _recorded.add(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            with suppress(OSError):  # appending alone is enough on a local disk
                fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(max(file.seek(0, 2) - 1, 0))
            start = b"" if file.read(1) in (b"", b"\n") else b"\n"  # after a line that a kill cut short
            file.write(start + job.dumps().encode() + b"\n")
    except OSError as error:
        log.warn_once(f"GEMMs are not being recorded in {path}: {error.strerror}")


def read(path: Path) -> list[Job]:
    """The distinct jobs in a file. A line that was cut short is skipped with a warning. Raises SpecError."""
    jobs = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(map(str.strip, file), start=1):
                if _is_cut_short(line):
                    log.warn_once(f"{path}:{number} is cut short, and is passed over")
                elif line:
                    jobs.append(_at(f"{path}:{number}", line))
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise SpecError(f"cannot read {path}: {cause}") from None
    return list(dict.fromkeys(jobs))


def _is_cut_short(line: str) -> bool:
    return line.startswith('{"') and line.count("{") > line.count("}")


def _at(place: str, line: str) -> Job:
    try:
        return Job.loads(line)
    except SpecError as error:
        raise SpecError(f"{place}: {error}") from None
