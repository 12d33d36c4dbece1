"""Estimates the time of the `cp.async` kernel, from what is published about an A100. Nothing is fitted to timings."""

from math import ceil

from cutlass_backend.kernels.ampere_config import CHUNK_DEPTH, AmpereConfig
from cutlass_backend.kernels.lean.mixed_cost import dequantising_instructions
from cutlass_backend.kernels.lean.waves import bottleneck
from cutlass_backend.spec import GemmSpec, Gpu, Problem

_CLOCKS_PER_US = 1410
_LAUNCH_US = 1.0  # as for the decode kernel
_L2_BYTES_PER_US = 4e6
_DRAM_EFFICIENCY = 0.88

# Rates of one SM, per clock.
_FMAS = 1024
_SHARED_BYTES = 128
_COPIED_BYTES = 48
_INSTRUCTIONS = 2.5  # of four, since integer ones take two slots
_OUTPUTS = 12
_BUSY_WARPS = 8  # with fewer, nothing fills the time that a warp spends waiting

# Latencies, in clocks.
_LOAD = 800
_BARRIER = 60
_EPILOGUE = 700

# Instructions of one warp.
_PER_STEP = 20
_PER_COPY = 5


def async_us(spec: GemmSpec, config: AmpereConfig, problem: Problem, gpu: Gpu) -> float:
    down, across = ceil(problem.n / config.tile_m), ceil(problem.m / config.tile_n)
    tiles, steps = ceil(down * across / gpu.sms), ceil(problem.k / config.tile_k)  # on the busiest SM
    sharing = min(tiles, config.ctas_per_sm(spec, gpu.shared_bytes) or 1)
    tokens = problem.m / across  # those past the edge are not loaded
    weight_bytes = config.weight_bytes(spec)
    copied_bytes = weight_bytes + 2 * tokens * config.tile_k

    ends = _LOAD + _EPILOGUE + config.tile_m * config.tile_n * (1 + config.warps_k) / 2 / _OUTPUTS
    mainloop = bottleneck(
        4,
        tiles * steps * _step_clocks(spec, config, copied_bytes, sharing) / _CLOCKS_PER_US,
        down * across * steps * copied_bytes / _L2_BYTES_PER_US,
        down * steps * weight_bytes / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
    )
    return _LAUNCH_US + mainloop + ceil(tiles / sharing) * ends / _CLOCKS_PER_US


def _step_clocks(spec: GemmSpec, config: AmpereConfig, copied_bytes: float, sharing: int) -> float:
    """One stage of the mainloop, on an SM that so many CTAs share."""
    fmas = config.tile_m * config.tile_n * config.tile_k / (1 + spec.sparse)
    read_bytes = config.warps_n * config.weight_bytes(spec) + config.warps_m * 2 * config.tile_n * config.tile_k
    fragments = config.warps_n * config.tile_m // 16 * config.tile_k // CHUNK_DEPTH
    instructions = (
        fmas / (16 * 8 * 16)
        + (read_bytes + _PER_COPY * config.stage_bytes(spec)) / (32 * 16)
        + (2 * fragments * dequantising_instructions(spec.weights) if spec.weights else 0)
        + _PER_STEP * config.warps
    )
    work = bottleneck(3, fmas / _FMAS, (read_bytes + copied_bytes) / _SHARED_BYTES, instructions / _INSTRUCTIONS)
    stalls = 1.2 if config.warps * sharing < _BUSY_WARPS else 1
    return bottleneck(
        4, work * stalls + _BARRIER / sharing, copied_bytes / _COPIED_BYTES, _LOAD / ((config.stages - 1) * sharing)
    )
