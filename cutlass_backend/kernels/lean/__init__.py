"""Our own mainloops over CUTLASS's atoms, built by NVRTC in seconds."""

from cutlass_backend.kernels.lean.rendering import render
from cutlass_backend.kernels.lean.search import candidates, estimate_us
from cutlass_backend.kernels.lean.support import check

__all__ = ["candidates", "check", "estimate_us", "render"]
