"""A kernel enters a race only after it has built, loaded and produced the right values."""

import torch

from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.runtime.dispatch import warn_dropped
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import GemmSpec, Kernel


class Trial:
    def __init__(self, spec: GemmSpec, operands: list[torch.Tensor], out: torch.Tensor) -> None:
        self._operands = operands
        self._out = out
        self._reference = Reference(spec, *operands, strict=True)

    def admit(self, kernel: Kernel) -> Launcher | None:
        """Returns None, with a warning, for a kernel that fails."""
        try:
            launcher = Launcher(kernel, self._out.get_device())
            self._reference.poison(self._out)
            launcher(*self._operands, out=self._out)
            self._reference.check("it", self._out)
        except CutlassBackendError as error:
            warn_dropped(kernel, error)
            return None
        return launcher
