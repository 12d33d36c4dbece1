"""Checks of a kernel's values in this process."""

from math import prod

import torch

from cutlass_backend.errors import CutlassBackendError, MismatchError
from cutlass_backend.runtime.device import free_bytes, returning_memory
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import size_of, torch_dtype
from cutlass_backend.runtime.random_operands import RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.screening.screen import UncheckedError, warn_dropped
from cutlass_backend.spec import GemmSpec, Kernel, Problem
from cutlass_backend.spec.operands import operands_of, output_of

_GUARD_ELEMENTS = 2**17
_GUARD_VALUE = 113
_SPARE_BYTES = 2**28  # for the reference, and for cuBLAS, whose workspace stays allocated
_NO_MEMORY = "the GPU has too little free memory for one"


class Trial:
    """The worker has passed a race's kernels, but on operands of its own. These are the race's, with their strides."""

    def __init__(self, spec: GemmSpec, operands: list[torch.Tensor], out: torch.Tensor) -> None:
        self._operands = operands
        self._out = out
        self._reference = Reference(spec, *operands, strict=True)

    def admit(self, kernel: Kernel) -> Launcher | None:
        """Returns None, with a warning, for a kernel that fails."""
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


def check_alone(kernel: Kernel, problem: Problem, device: torch.device) -> None:
    """In place of the worker, with guard bands around the output. Raises MismatchError or UncheckedError."""
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise UncheckedError("they were first needed during CUDA graph capture")
        roles = [*operands_of(kernel.spec, problem), output_of(kernel.spec, problem)]
        if sum(role.bytes for role in roles) + _SPARE_BYTES > free_bytes(device):
            raise UncheckedError(_NO_MEMORY)
    try:
        with returning_memory():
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
    Trial(kernel.spec, RandomOperands(kernel.spec, device)(problem), out.view(size)).check(kernel)
    if stray := int((torch.cat([before, after]) != _GUARD_VALUE).sum()):
        raise MismatchError(f"{stray} values outside the output were written")
