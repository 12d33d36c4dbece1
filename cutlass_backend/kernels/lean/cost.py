"""Estimates a dense kernel's time, well enough to choose the few that are worth building.

Rates and latencies are least-squares fits to H100 timings, on shapes outside the benchmark suite.
"""

from functools import partial
from math import ceil

from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.lean.waves import Latencies, bottleneck, grid, total_us
from cutlass_backend.kernels.typed_config import TypedConfig
from cutlass_backend.spec import Gpu, Problem

# Rates, per microsecond.
_FMAS_PER_SM = 3.3e6  # of 16-bit elements; in bytes of K, every type runs at one rate
_SHARED_BYTES_PER_SM = 2.3e5
_L2_BYTES = 12.4e6
_L2_FILL_BYTES = 5.5e6  # L2 has two halves, and a line that several SMs read is brought into both
_DRAM_EFFICIENCY = 0.955

# Latencies, in microseconds.
_LATENCIES = Latencies(
    launch=1.23,
    cluster_launch=0.1,
    unhidden_prologue=0.34,
    crowding=0.75,
    epilogue=0.27,
    epilogue_per_accumulator=0.0083,
    reduction_per_element=1.9e-4,
    next_split_wave=3.1,
)
_LOAD = 0.48
_STEP = 0.082
_MULTICAST_STEP = 0.038
_PROMOTION, _PROMOTION_PER_ACCUMULATOR = 0.05, 7e-4  # for each block of rows
_PROMOTING_SLOWDOWN = 1.07  # even when two warpgroups cover each other's stops

_IDLE_STAGES = 1.5  # being read or released, and so not hiding a load

# The decode kernel, whose few constants are read off such timings.
_DECODE_LAUNCH = 1.8
_DECODE_LOAD = 0.7  # of all the steps that a warp keeps in flight
_DECODE_STEP_DEPTH = 32
_TOKEN_SLOWDOWN = 0.004  # for each token, which every CTA reads again


def dense_us(config: LeanConfig, problem: Problem, gpu: Gpu) -> float:
    rows, cols, down, across, waves = grid(config, problem, gpu)
    line_bytes = _element_bytes(config) * problem.k * problem.batches
    lines_per_cluster = config.tile_m * config.cluster_m + config.tile_n * config.cluster_n
    limits = (
        line_bytes * down * across * lines_per_cluster / _L2_BYTES,
        line_bytes * (rows * min(across, 2) + cols * min(down, 2)) / _L2_FILL_BYTES,
        line_bytes * problem.n / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
    )
    return total_us(config, problem, waves, _LATENCIES, partial(_step_us, config), *limits)


def decode_us(config: DecodeConfig, problem: Problem, gpu: Gpu) -> float:
    across = ceil(problem.m / config.tile_n)
    waves = ceil(ceil(problem.n / config.tile_m) * across / (gpu.sms * config.ctas_per_sm(None)))
    loads = ceil(problem.k / (_DECODE_STEP_DEPTH * config.warps * config.stages))
    dram_us = 2 * problem.n * problem.k * across / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY)
    return _DECODE_LAUNCH + max(waves * loads * _DECODE_LOAD, dram_us * (1 + _TOKEN_SLOWDOWN * problem.m))


def _step_us(config: LeanConfig, sharing: int) -> float:
    """One stage of the mainloop, on one SM."""
    line_bytes = config.tile_k * _element_bytes(config)
    operand_bytes = config.tile_m // 64 * (64 + config.tile_n) * line_bytes  # each WGMMA reads both sides
    mma_us = config.tile_m * config.tile_n * line_bytes / 2 / _FMAS_PER_SM
    step = bottleneck(
        3,
        max(mma_us, _promoting_us(config, mma_us) / sharing),
        operand_bytes / _SHARED_BYTES_PER_SM,
        _LOAD / ((config.stages - _IDLE_STAGES) * sharing),
        _STEP,
    )
    return step + _MULTICAST_STEP * (config.cluster_m * config.cluster_n > 1)


def _promoting_us(config: LeanConfig, mma_us: float) -> float:
    """One warpgroup's stage, if it stops after each run of each block to add up its sums."""
    if not (isinstance(config, TypedConfig) and config.promotes) or config.overlaps:
        return 0
    blocks, runs = config.blocks, config.tile_k // 128
    stops = runs * (blocks * _PROMOTION + config.accumulators * _PROMOTION_PER_ACCUMULATOR)
    return max(mma_us * blocks * 64 / config.tile_m + stops, _PROMOTING_SLOWDOWN * mma_us)


def _element_bytes(config: LeanConfig) -> int:
    return config.element_bytes if isinstance(config, TypedConfig) else 2
