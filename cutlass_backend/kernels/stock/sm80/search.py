"""Ranks the tiles by the rates of an A100's units. No figure here was fitted to a measurement."""

from math import ceil

from cutlass_backend.kernels.kernel import Config
from cutlass_backend.kernels.lean.waves import bottleneck
from cutlass_backend.kernels.stock.sm80 import space, support
from cutlass_backend.kernels.stock_sm80_config import StockSm80Config
from cutlass_backend.spec import GemmSpec, Gpu, Problem

# For one SM, in a microsecond.
_MULTIPLY_ADDS, _SHARED_BYTES, _L2_BYTES = 1.44e6, 1.8e5, 4.5e4
_LAUNCH_US, _LOAD_LATENCY_US, _EPILOGUE_US, _FIX_UP_US = 2.5, 0.8, 1.0, 3.0
_SAME_TILE_HANDICAP = 1.15


def candidates(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Config]:
    """Configs that differ only in depth come after the other good tiles."""
    fitting = [
        x for x in space.configs(spec, support.widest_vector(spec, problem)) if support.suits(spec, x, problem, gpu)
    ]
    scores: dict[Config, float] = {}
    for config in sorted(fitting, key=lambda config: estimate_us(spec, config, problem, gpu)):
        twins = sum(other.output_tile == config.output_tile for other in scores)
        scores[config] = estimate_us(spec, config, problem, gpu) * _SAME_TILE_HANDICAP**twins
    return sorted(scores, key=scores.__getitem__)[:count]


def estimate_us(spec: GemmSpec, config: Config, problem: Problem, gpu: Gpu) -> float:
    assert isinstance(config, StockSm80Config)
    tile_m, tile_n = config.output_tile
    tiles, steps = ceil(problem.m / tile_m) * ceil(problem.n / tile_n), ceil(problem.k / config.tile_k)
    waves = ceil(tiles / gpu.sms)

    stage = space.stage_bytes(spec, config)
    resident = max(1, min(2, gpu.shared_bytes // space.shared_bytes(spec, config), waves))
    fragments = 2 * config.tile_k * (config.tile_m * config.warps_n + config.tile_n * config.warps_m)
    step_us = bottleneck(
        4,
        tile_m * tile_n * config.tile_k / _MULTIPLY_ADDS / (1 + spec.sparse),
        (stage + fragments) / _SHARED_BYTES,
        stage / _L2_BYTES,
        _LOAD_LATENCY_US / (config.stages - 1) / resident,
    )
    busy = waves * (steps * step_us + _EPILOGUE_US / resident)
    if not spec.sparse:
        busy = min(busy, busy * tiles / gpu.sms / waves + _FIX_UP_US)  # stream-K

    m, n, k, _ = problem
    weight_bytes = n * spec.b_rows(k) * (1 if spec.weights else 2)
    return _LAUNCH_US + bottleneck(4, busy, (weight_bytes + 2 * m * (n + k)) / gpu.peak_bytes_per_us)
