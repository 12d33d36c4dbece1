"""Stock kernels for sm90: CUTLASS 3.x's warp-specialised TMA kernels, with a visitor tree for an epilogue."""

from cutlass_backend.kernels.stock.sm90.cost import estimate_us
from cutlass_backend.kernels.stock.sm90.rendering import TARGET, render
from cutlass_backend.kernels.stock.sm90.search import candidates, suits
from cutlass_backend.kernels.stock.sm90.space import config_obstacle
from cutlass_backend.kernels.stock.sm90.support import check_problem, check_spec

__all__ = ["TARGET", "candidates", "check_problem", "check_spec", "config_obstacle", "estimate_us", "render", "suits"]
