"""Estimates the time of a kernel for 2:4 weights. It counts bytes of K, in which 8- and 16-bit kernels are alike.

Rates and latencies are least-squares fits to H100 timings, on shapes outside the benchmark suite.
"""

from functools import partial

from cutlass_backend.kernels.lean.waves import Latencies, bottleneck, grid, total_us
from cutlass_backend.kernels.sparse_config import SparseConfig
from cutlass_backend.spec import Gpu, Problem

# Rates, per microsecond.
_SHARED_BYTES_PER_SM = 1.92e5
_L2_BYTES = 1.45e7
_L2_FILL_BYTES = 4.69e6
_DRAM_EFFICIENCY = 0.914

# Latencies, in microseconds.
_LATENCIES = Latencies(
    launch=0.917,
    cluster_launch=0.721,
    unhidden_prologue=0.217,
    crowding=0.634,
    epilogue=0.973,
    epilogue_per_accumulator=1.88e-3,
    reduction_per_element=9.67e-5,
    next_split_wave=2.98,
)
_LOAD = 0.58
_STEP = 0.152
_COPY = 0.0414  # TMA's time for each 64 lines of a box, however short they are
_MULTICAST_STEP = 0.0205
_PROMOTION_PER_ACCUMULATOR = 1.60e-3


def sparse_us(config: SparseConfig, problem: Problem, gpu: Gpu) -> float:
    _, _, down, across, waves = grid(config, problem, gpu)
    steps = problem.k / config.tile_k
    channel_bytes = problem.k * (config.element_bytes / 2 + 1 / 8)
    token_bytes = problem.k * config.element_bytes
    tokens_bytes_per_step = config.stage_bytes - config.weight_bytes
    cluster_bytes = steps * (config.weight_bytes * config.cluster_m + tokens_bytes_per_step * config.cluster_n)
    limits = (
        down * across * cluster_bytes / _L2_BYTES,
        (problem.n * channel_bytes * min(across, 2) + problem.m * token_bytes * min(down, 2)) / _L2_FILL_BYTES,
        problem.n * channel_bytes / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
    )
    return total_us(config, problem, waves, _LATENCIES, partial(_step_us, config), *limits)


def _step_us(config: SparseConfig, sharing: int) -> float:
    """One stage of the mainloop, on one SM. A sparse MMA waits for shared memory, not for the tensor cores."""
    line_bytes = config.tile_k * config.element_bytes
    read_bytes = config.tile_m // 64 * (32 + config.tile_n) * line_bytes
    lines = config.tile_m * max(line_bytes // 256, 1) + config.tile_n * line_bytes // 128
    step = bottleneck(
        3,
        read_bytes / _SHARED_BYTES_PER_SM + _PROMOTION_PER_ACCUMULATOR * config.accumulators * config.promotes,
        lines / 64 * _COPY,
        _LOAD / ((config.stages - 1.5) * sharing),
        _STEP / sharing,
    )
    return step + _MULTICAST_STEP * (config.cluster_m * config.cluster_n > 1)
