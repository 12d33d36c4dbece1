"""A `Case`, which is what a standalone program reproduces, and the manifest.json that describes it to the program."""

import json
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from cutlass_backend import __version__, settings
from cutlass_backend.jit import cache, locate
from cutlass_backend.jit.build import Sources
from cutlass_backend.jit.inventory import TUNING, TUNING_VERSION
from cutlass_backend.jit.locate import Machine
from cutlass_backend.kernels import Kernel, Plan
from cutlass_backend.spec import GemmSpec, Problem, method
from cutlass_backend.spec.tensors import ALIGNMENT_BYTES, TensorSpec, output_of, tensors_of
from cutlass_backend.standalone import runner

FORMAT_VERSION = 1  # as in runner/problem.h
FILE = "manifest.json"
_WARM_UP_US = 250_000  # an H100's clock swings for about 200 ms after a load begins
_FLAT_LIST = re.compile(r"\[\n[^][{}]*\]")


class Tensor(NamedTuple):
    """An operand or output, as it lies in GPU memory."""

    role: TensorSpec
    strides: tuple[int, int]
    misalignment: int = 0  # in bytes
    write: Callable[[BinaryIO], None] | None = None  # writes captured values, in runner/tensor.h's order
    batch_stride: int = 0  # zero where all batches share one matrix

    @property
    def file(self) -> str:
        return f"tensors/{self.role.name}.bin"


@dataclass(frozen=True)
class Case:
    """A kernel at one problem size, on operands that were captured from a run or are drawn from a seed."""

    kernel: Kernel
    problem: Problem
    seed: int = 0
    captured: Sequence[Tensor] = ()
    machine: Machine | None = None
    torch_version: str | None = None

    @property
    def tensors(self) -> Sequence[Tensor]:
        """The operands, then the output."""
        return self.captured or seeded_tensors(self.kernel.spec, self.problem)


def seeded_tensors(spec: GemmSpec, problem: Problem) -> list[Tensor]:
    """The operands and then the output, without padding and no better aligned than the spec promises."""
    tensors = []
    for role in [*tensors_of(spec, problem), output_of(spec, problem)]:
        misalignment = spec.alignment % ALIGNMENT_BYTES if role.name in ("a", "b") else 0
        tensors.append(Tensor(role, role.strides, misalignment, batch_stride=role.batch_stride))
    return tensors


class RecordedTime(NamedTuple):
    """How one choice did in one tuning record."""

    problem: Problem
    us: float
    has_won: bool
    machine: Machine
    plan: Plan | None  # the kernels behind the choice's name, if the record lists them


def recorded_times(name: str) -> list[RecordedTime]:
    """Every recorded time of a choice: wins first, and the latest first. Damaged records are skipped."""
    found = []
    for text in cache.read_files(TUNING, "*.json"):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if name.encode(errors="replace") in text and (record := json.loads(text))["version"] == TUNING_VERSION:
                us, plan = float(record["us"][name]), record.get("plans", {}).get(name)
                problem = Problem(*map(int, record["problem"].split("x")))
                machine = Machine(str(record["gpu"]), record.get("driver"))
                has_won = record["winner"] == name
                found.append(RecordedTime(problem, us, has_won, machine, plan and Plan.from_json(plan)))
    return sorted(found, key=lambda time: not time.has_won)


def describe(case: Case, sources: Sources) -> dict[str, Any]:
    kernel, problem = case.kernel, case.problem
    machine = case.machine or locate.machine()
    tile_m, tile_n = kernel.output_tile
    return {
        "version": FORMAT_VERSION,
        "name": kernel.name,
        "family": kernel.family,
        "kernel": kernel.to_json(),
        "tile": {"m": tile_m, "n": tile_n},
        **describe_problem(problem, case.tensors, case.seed),
        "timing": {
            "l2_multiple": method.l2_multiple(problem.m),
            "max_calls": method.MAX_CALLS,
            "replay_us": method.REPLAY_US,
            "max_replay_us": method.MAX_REPLAY_US,
            "warm_up_us": _WARM_UP_US,
        },
        "tuner": _tuner(case, machine.gpu),
        **machine._asdict(),
        "flags": {**sources.flags, "runner": runner.FLAGS},
        "versions": {
            "cutlass_backend": __version__,
            **locate.header_versions(),
            **sources.versions,
            "cxx": locate.compiler_version(*locate.cxx_compiler()),
            "host": platform.platform(),
            "torch": case.torch_version,
        },
    }


def describe_problem(problem: Problem, tensors: Sequence[Tensor], seed: int = 0) -> dict[str, Any]:
    """The part of a manifest that is the same for every kernel, which is also sent to the worker."""
    *operands, out = tensors
    return {
        "problem": problem._asdict(),
        "operands": [_operand(tensor) for tensor in operands],
        "out": _matrix(out),
        "seed": seed,
        "pdl": settings.pdl(),
    }


def dumps(manifest: dict[str, Any]) -> str:
    """Indented JSON, with each shape or list of flags on one line."""
    return _FLAT_LIST.sub(lambda items: json.dumps(json.loads(items[0])), json.dumps(manifest, indent=2)) + "\n"


def _matrix(tensor: Tensor) -> dict[str, Any]:
    role = tensor.role
    layout = {"shape": role.shape, "strides": tensor.strides, "misalignment": tensor.misalignment}
    batches = {"batches": role.batches, "batch_stride": tensor.batch_stride} if tensor.batch_stride else {}
    return {"name": role.name, "type": role.element, **layout, **batches}


def _operand(tensor: Tensor) -> dict[str, Any]:
    if tensor.role.is_written:
        return _matrix(tensor)
    values = {"spread": tensor.role.spread, "whole_up_to": tensor.role.whole_up_to}
    return {**_matrix(tensor), **values, "file": tensor.file if tensor.write else None}


def _tuner(case: Case, gpu: str | None) -> dict[str, Any] | None:
    """The autotuner's time for this kernel and size, preferably on the same GPU model."""
    seen = [time for time in recorded_times(case.kernel.name) if time.problem == case.problem]
    best = min(seen, key=lambda time: time.machine.gpu != gpu, default=None)
    return {"us": best.us, **best.machine._asdict()} if best else None
