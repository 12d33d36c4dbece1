"""Our own mainloops over CUTLASS's atoms, built by NVRTC in seconds."""

from cutlass_backend.families.lean.rendering import render
from cutlass_backend.families.lean.search import candidates, estimate_us
from cutlass_backend.families.lean.support import check_problem, check_spec

__all__ = ["candidates", "check_problem", "check_spec", "estimate_us", "render"]
