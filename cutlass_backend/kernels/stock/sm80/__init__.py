"""CUTLASS 2.x GEMMs, for sm80 to sm89."""

from cutlass_backend.kernels.stock.sm80.rendering import render
from cutlass_backend.kernels.stock.sm80.search import candidates, estimate_us
from cutlass_backend.kernels.stock.sm80.support import check_problem, check_spec, config_obstacle, suits

TARGET = "sm_80"
__all__ = ["candidates", "check_problem", "check_spec", "config_obstacle", "estimate_us", "render", "suits"]
