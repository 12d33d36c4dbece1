"""Estimates a lean kernel's time, well enough to choose the few that are worth building.

Rates and latencies are least-squares fits to H100 timings, on shapes outside the benchmark suite.
"""

from math import ceil
from typing import NamedTuple

from cutlass_backend.spec import Gpu, LeanConfig, Problem

# Rates, per microsecond.
_FMAS_PER_SM = 3.3e6
_SHARED_BYTES_PER_SM = 2.3e5
_L2_BYTES = 12.4e6
_L2_FILL_BYTES = 5.5e6  # L2 has two halves, and a line that several SMs read is brought into both
_DRAM_EFFICIENCY = 0.955

# Latencies, in microseconds.
_LAUNCH = 1.23
_CLUSTER_LAUNCH = 0.1
_UNHIDDEN_PROLOGUE = 0.34  # when there is no room to start beside the previous kernel
_CROWDING = 0.75  # when two CTAs of one launch share an SM
_LOAD = 0.48
_STEP = 0.082
_MULTICAST_STEP = 0.038
_EPILOGUE, _EPILOGUE_PER_ACCUMULATOR = 0.27, 0.0083
_REDUCTION_PER_ELEMENT = 1.9e-4
_NEXT_SPLIT_WAVE = 3.1  # split-K clusters are not persistent

_IDLE_STAGES = 1.5  # being read or released, and so not hiding a load


class Grid(NamedTuple):
    """In the MMA's frame, counting a cluster's tiles as one."""

    rows: int
    cols: int
    down: int
    across: int
    waves: int


def grid(config: LeanConfig, problem: Problem, gpu: Gpu) -> Grid:
    rows, cols = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
    down = ceil(rows / (config.tile_m * config.cluster_m))
    across = ceil(cols / (config.tile_n * config.cluster_n))
    # A cluster cannot span GPCs, so those larger than a pair strand about one SM in eleven.
    usable = gpu.sms if config.cluster_size <= 2 else gpu.sms * 10 // 11 - (config.cluster_size % 2)
    return Grid(rows, cols, down, across, ceil(down * across / max(1, usable // config.cluster_size)))


def dense_us(config: LeanConfig, problem: Problem, gpu: Gpu) -> float:
    rows, cols, down, across, waves = grid(config, problem, gpu)
    is_split, ctas_per_sm = config.split_k > 1, config.ctas_per_sm
    sharing = min(ctas_per_sm, waves) if is_split else 1

    epilogue = _EPILOGUE + _EPILOGUE_PER_ACCUMULATOR * config.accumulators
    if is_split:
        epilogue += _REDUCTION_PER_ELEMENT * config.tile_m * config.tile_n
        between_tiles = (epilogue + _NEXT_SPLIT_WAVE) * (ceil(waves / sharing) - 1)
    else:
        between_tiles = 0 if config.pingpong else epilogue * (waves - 1)
    steps = waves * ceil(problem.k / (config.tile_k * config.split_k))

    line_bytes = 2 * problem.k
    lines_per_cluster = config.tile_m * config.cluster_m + config.tile_n * config.cluster_n
    busy = bottleneck(
        4,
        steps * _step_us(config, sharing) + between_tiles,
        line_bytes * down * across * lines_per_cluster / _L2_BYTES,
        line_bytes * (rows * min(across, 2) + cols * min(down, 2)) / _L2_FILL_BYTES,
        line_bytes * problem.n / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
    )
    start = _LAUNCH + _CLUSTER_LAUNCH * (config.cluster_size > 1) + _UNHIDDEN_PROLOGUE * (ctas_per_sm == 1)
    return start + _CROWDING * (sharing > 1) + busy + epilogue


def _step_us(config: LeanConfig, sharing: int) -> float:
    """One stage of the mainloop, on one SM."""
    operand_bytes = config.tile_m // 64 * (64 + config.tile_n) * config.tile_k * 2  # each WGMMA reads both sides
    step = bottleneck(
        3,
        config.tile_m * config.tile_n * config.tile_k / _FMAS_PER_SM,
        operand_bytes / _SHARED_BYTES_PER_SM,
        _LOAD / ((config.stages - _IDLE_STAGES) * sharing),
        _STEP,
    )
    return step + _MULTICAST_STEP * (config.cluster_m * config.cluster_n > 1)


def bottleneck(sharpness: int, *times: float) -> float:
    """A soft maximum: work overlaps, but never perfectly."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
