"""manifest.json: all that the program knows of its problem, and where the folder came from."""

import json
import platform
import re
from collections.abc import Sequence
from typing import Any

from cutlass_backend import __version__, settings
from cutlass_backend.jit import driver, locate
from cutlass_backend.jit.build import Sources
from cutlass_backend.spec import Problem, method
from cutlass_backend.standalone import runner, timings
from cutlass_backend.standalone.case import Case, Tensor

FORMAT_VERSION = 1  # as in runner/problem.h
FILE = "manifest.json"
_WARM_UP_US = 250_000  # an H100's clock swings for about 200 ms after a load begins
_FLAT_LIST = re.compile(r"\[\n[^][{}]*\]")


def describe(case: Case, sources: Sources) -> dict[str, Any]:
    kernel, problem = case.kernel, case.problem
    machine = case.machine or driver.machine()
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
    """The part that is the same for every kernel."""
    *operands, out = tensors
    return {
        "problem": problem._asdict(),
        "operands": [_operand(tensor) for tensor in operands],
        "out": _matrix(out),
        "seed": seed,
        "pdl": settings.pdl(),
    }


def dumps(manifest: dict[str, Any]) -> str:
    """With a shape or a list of flags on one line."""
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
    """What the tuner saw at this size, on this kind of GPU if it can."""
    seen = [sighting for sighting in timings.sightings(case.kernel.name) if sighting.problem == case.problem]
    best = min(seen, key=lambda sighting: sighting.machine.gpu != gpu, default=None)
    return {"us": best.us, **best.machine._asdict()} if best else None
