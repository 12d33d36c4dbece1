"""What the cost models of the sm90 kernels share: how tiles fall into waves, and what surrounds the mainloop."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.spec import Gpu, Problem


class Latencies(NamedTuple):
    """In microseconds."""

    launch: float
    cluster_launch: float
    unhidden_prologue: float  # when there is no room to start beside the previous kernel
    crowding: float  # when two CTAs of one launch share an SM
    epilogue: float
    epilogue_per_accumulator: float
    reduction_per_element: float
    next_split_wave: float  # split-K clusters are not persistent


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
    return Grid(rows, cols, down, across, ceil(down * across * problem.batches / max(1, usable // config.cluster_size)))


def total_us(
    config: LeanConfig, problem: Problem, waves: int, costs: Latencies, step_us: Callable[[int], float], *limits: float
) -> float:
    """`step_us` times one stage on an SM that so many CTAs share. `limits` are the times that memory needs."""
    is_split, ctas_per_sm = config.split_k > 1, config.ctas_per_sm
    sharing = min(ctas_per_sm, waves) if is_split else 1

    epilogue = costs.epilogue + costs.epilogue_per_accumulator * config.accumulators
    if is_split:
        epilogue += costs.reduction_per_element * config.tile_m * config.tile_n
        between_tiles = (epilogue + costs.next_split_wave) * (ceil(waves / sharing) - 1)
    else:
        between_tiles = 0 if config.pingpong else epilogue * (waves - 1)
    steps = waves * ceil(problem.k / (config.tile_k * config.split_k))

    busy = bottleneck(4, steps * step_us(sharing) + between_tiles, *limits)
    start = (
        costs.launch + costs.cluster_launch * (config.cluster_size > 1) + costs.unhidden_prologue * (ctas_per_sm == 1)
    )
    return start + costs.crowding * (sharing > 1) + busy + epilogue


def bottleneck(sharpness: int, *times: float) -> float:
    """A soft maximum: work overlaps, but never perfectly."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
