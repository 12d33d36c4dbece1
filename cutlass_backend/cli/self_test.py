"""The part of `doctor` that needs a GPU: it describes the card, and runs one kernel of each kind against float64."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from cutlass_backend.errors import MismatchError, UnsupportedError
from cutlass_backend.jit import locate
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime import validation
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import DType, Family, Gpu, Problem
from cutlass_backend.spec.ops import OPS, usual_spec

_MANY_TOKENS, _FEW_TOKENS = Problem(200, 264, 1096), Problem(2, 264, 1096)  # no tile divides them
_CASES = {op: (op, _MANY_TOKENS) for op in OPS} | {"int4, decoding": ("int4", _FEW_TOKENS)}


def checks() -> dict[str, Callable[[], str]]:
    """Each row's name, and a function that gives its text or raises. Their builds start now."""
    device = torch.device("cuda")
    chosen = kernels(gpu_of(device))
    registry.start_builds(kernel for kernel, _ in chosen.values())
    runs = {f"self-test: {name}": partial(_run, *case, device) for name, case in chosen.items()}
    return {"card": partial(_describe, device), **runs}


def kernels(gpu: Gpu) -> dict[str, tuple[Kernel, Problem]]:
    """The cost model's first lean kernel for each case that the settings do not deny."""
    chosen = {}
    for name, (op, problem) in _CASES.items():
        with suppress(UnsupportedError):
            spec = usual_spec(op, DType.BF16, bias=True)
            chosen[name] = registry.candidates(spec, problem, gpu, family=Family.LEAN)[0], problem
    return chosen


def _describe(device: torch.device) -> str:
    (major, minor), gpu = torch.cuda.get_device_capability(device), gpu_of(device)
    resources = f"{gpu.sms} SMs, {gpu.shared_bytes // 1024} KB of shared memory, {gpu.peak_bytes_per_us / 1e3:.0f} GB/s"
    return f"sm{major}{minor}, {resources}, driver {locate.machine().driver}"


def _run(kernel: Kernel, problem: Problem, device: torch.device) -> str:
    registry.build(kernel)  # validation would only warn of a build that fails
    if not validation.validated([kernel], problem, device):  # in the worker first, where a fault ends no other row
        cause = validation.failure_of(kernel, device) or "see the warning above"
        raise MismatchError(f"{kernel.name} failed validation: {cause}")
    validation.check_alone(kernel, problem, device)  # that pass may have come from the cache
    return f"{kernel.name} matches float64"
