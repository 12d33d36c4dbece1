"""Validates kernels before they first run on a device: in the worker process, or else in this one."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from functools import cache
from math import prod

import torch

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError, MismatchError
from cutlass_backend.jit import background
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime.device import free_bytes, has_plenty_free, index_of, is_in_use, returning_memory
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import RandomOperands, size_of, torch_dtype
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.tensors import output_of, tensors_of
from cutlass_backend.standalone.validation import Failure, UncheckedError, Validator, is_rejected, warn_dropped

_GUARD_ELEMENTS = 2**17
_GUARD_VALUE = 113
_SPARE_BYTES = 2**28  # for the reference, and for cuBLAS, whose workspace stays allocated
_NO_MEMORY = "the GPU has too little free memory for one"


def not_rejected(kernels: Sequence[Kernel], device: torch.device) -> list[Kernel]:
    """The kernels that have not failed on this kind of GPU and driver, or all if every one has. It builds nothing."""
    validator, kept = _validator(device), []
    for kernel in kernels:
        if failure := validator.result(kernel).failure:
            log.info(f"{kernel.name} is left out: {failure}")
        else:
            kept.append(kernel)
    return kept or list(kernels)


def validated(kernels: Sequence[Kernel], problem: Problem, device: torch.device) -> list[Kernel]:
    """The kernels of one spec that pass at this size. It builds and tries the new ones, and warns of failures."""
    return _validator(device).validate(kernels, problem)


def failure_of(kernel: Kernel, device: torch.device) -> Failure | None:
    """How the kernel has failed on this kind of GPU and driver, if it has."""
    return _validator(device).result(kernel).failure


def validate_ahead(
    kernels: Sequence[Kernel],
    problem: Problem,
    device: torch.device,
    alone: Callable[[], AbstractContextManager[object]],
) -> None:
    """Validates kernels in the background, once they are built. `alone` keeps that from disturbing any timing.

    The worker takes GPU memory that the program has not allowed for, so this does nothing unless plenty is free.
    """
    if not (settings.worker() and torch.cuda.is_initialized()) or torch.cuda.is_current_stream_capturing():
        return
    validator, kernels = _validator(device), [x for x in kernels if not registry.is_denied(x)]
    builds = list(registry.start_builds(kernels).values())
    needed = sum(role.bytes for kernel in kernels[:1] for role in tensors_of(kernel.spec, problem))

    def validate() -> None:
        wait(builds)
        with alone():
            validator.validate_ahead(kernels, problem)

    if builds and has_plenty_free(device, needed):
        background.in_turn(validate)


def may_run(kernel: Kernel, problem: Problem, device: torch.device) -> bool:
    """Whether a winner may run. It may have been chosen on another machine, so a pass at any size will do."""
    validator = _validator(device)
    result = validator.result(kernel)
    return not is_rejected(kernel, result) if result.passed else bool(validator.validate([kernel], problem))


def _validator(device: torch.device) -> Validator:
    def check_here(kernel: Kernel, problem: Problem) -> None:
        check_alone(kernel, problem, device)

    return Validator(index_of(device), torch.cuda.get_device_name(device), check_here)


class Checker:
    """Compares kernels with float64 on given operands. The worker's own may have had other strides."""

    def __init__(self, spec: GemmSpec, operands: list[torch.Tensor], out: torch.Tensor) -> None:
        self._operands = operands
        self._out = out
        self._reference = Reference(spec, *operands, strict=True)

    def launcher_if_right(self, kernel: Kernel) -> Launcher | None:
        """A launcher for the kernel, or None and a warning if its result is wrong."""
        try:
            return self.check(kernel)
        except CutlassBackendError as error:
            warn_dropped(kernel, error)
            return None

    def check(self, kernel: Kernel) -> Launcher:
        launcher = Launcher(kernel, self._out.get_device())
        self._reference.poison(self._out)
        launcher(*self._operands, out=self._out)
        self._reference.check("it", self._out)
        return launcher


@cache
def load_checker(device: torch.device) -> None:
    """Has torch load the kernels that a Checker uses. That takes half a second, which a wait for builds can hide."""
    if is_in_use(device):
        with suppress(torch.OutOfMemoryError), torch.no_grad():
            zeros = torch.zeros(256, 256, dtype=torch.bfloat16, device=device)
            Reference(GemmSpec("bf16"), zeros, zeros.t(), strict=True).check("zero", zeros)


def check_alone(kernel: Kernel, problem: Problem, device: torch.device) -> None:
    """Validates a kernel here, with guard bands around the output. Raises MismatchError or UncheckedError."""
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise UncheckedError("they were first needed during CUDA graph capture")
        roles = [*tensors_of(kernel.spec, problem), output_of(kernel.spec, problem)]
        if sum(role.bytes for role in roles) + _SPARE_BYTES > free_bytes(device):
            raise UncheckedError(_NO_MEMORY)
    try:
        with returning_memory(device):
            _check_with_guard_bands(kernel, problem, device)
    except torch.OutOfMemoryError:
        raise UncheckedError(_NO_MEMORY) from None


@torch.no_grad()
def _check_with_guard_bands(kernel: Kernel, problem: Problem, device: torch.device) -> None:
    role = output_of(kernel.spec, problem)
    size = size_of(role)
    count = prod(size)
    banded = torch.full([count + 2 * _GUARD_ELEMENTS], _GUARD_VALUE, dtype=torch_dtype(role.element), device=device)
    before, out, after = banded.split([_GUARD_ELEMENTS, count, _GUARD_ELEMENTS])
    Checker(kernel.spec, RandomOperands(kernel.spec, device)(problem), out.view(size)).check(kernel)
    if stray := int((torch.cat([before, after]) != _GUARD_VALUE).sum()):
        raise MismatchError(f"{stray} values outside the output were written")
