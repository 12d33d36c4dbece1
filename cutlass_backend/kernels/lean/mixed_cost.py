"""Estimates the time of the two kernels for quantised weights, in which dequantising is one more limit.

Rates and latencies are least-squares fits to H100 timings, on shapes outside the benchmark suite.
"""

from functools import partial
from math import ceil

from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.lean.waves import Latencies, bottleneck, grid, total_us
from cutlass_backend.kernels.mixed_config import MixedConfig
from cutlass_backend.spec import Arch, DType, Gpu, Problem, WeightFormat, WeightType, Zeros

_DRAM_EFFICIENCY = 0.878

# The WGMMA kernel, in microseconds. An MMA is 64 rows by 16 of K.
_LATENCIES = Latencies(
    launch=0.727,
    cluster_launch=0.547,
    unhidden_prologue=0.351,
    crowding=0.672,
    epilogue=1.47,
    epilogue_per_accumulator=1.46e-3,
    reduction_per_element=1.09e-4,
    next_split_wave=1.55,
)
_MMA_PER_COLUMN = 2.86e-4
_ISSUE_PER_INSTRUCTION = 9.78e-4
_ISSUE_PER_COLUMN = 1.11e-4
_STEP = 0.0563  # this and the next are waits, which other warpgroups on the SM fill
_SLICE = 0.0195
_LOAD = 0.65
_L2_BYTES = 1.59e7  # per microsecond

# The decode kernel. A step is one warp's, over 16 rows.
_DECODE_LAUNCH = 0.975
_TAIL = 0.521  # for each 16 rows of the last CTAs, which leave DRAM idle
_CTA = 1.02
_CTA_PER_WARP = 0.0371
_DECODE_LOAD = 0.483
_STEP_STRETCH = 4.4  # how much longer one warp takes over a step than it occupies the SM
_STEP_PER_INSTRUCTION = 2.11e-4
_STEP_PER_TOKEN_BYTE = 1.40e-5
_SLOWDOWN = {Arch.SM90: 1, Arch.SM80: 1.25}  # of a step, by the clocks of an H100 and an A100


def wgmma_us(config: MixedConfig, problem: Problem, gpu: Gpu) -> float:
    _, _, down, across, waves = grid(config, problem, gpu)
    l2_us = down * across * config.stage_bytes * problem.k / config.tile_k / _L2_BYTES
    dram_us = _dram_us(config.weights, problem, gpu)
    return total_us(config, problem, waves, _LATENCIES, partial(_step_us, config), l2_us, dram_us)


def _step_us(config: MixedConfig, sharing: int) -> float:
    """One stage of the mainloop, on one SM."""
    warpgroups = config.tile_m // 64
    mmas = warpgroups * config.tile_k // 16
    reads = 4 if config.weights.bits == 8 else 0  # bytes come in pairs, not by ldmatrix
    instructions = dequantising_instructions(config.weights) + reads
    issue = _ISSUE_PER_INSTRUCTION * instructions + _ISSUE_PER_COLUMN * config.tile_n
    waits = (_STEP + _SLICE * config.tile_k / config.slice_k) / (warpgroups * sharing)
    return bottleneck(
        4,
        mmas * config.tile_n * _MMA_PER_COLUMN,
        mmas * issue + waits,
        _LOAD / ((config.stages - 1.5) * sharing),
    )


def decode_us(config: DecodeConfig, weights: WeightFormat, problem: Problem, gpu: Gpu) -> float:
    ctas = ceil(ceil(problem.n / config.tile_m) * ceil(problem.m / config.tile_n) / gpu.sms)  # on the busiest SM
    depth = 512 // weights.bits
    steps, blocks = ceil(problem.k / depth), config.tile_m // 16
    own_steps = ceil(steps / config.warps)

    instructions = blocks * depth / 16 * (dequantising_instructions(weights) + ceil(config.tile_n / 8))
    step = _SLOWDOWN[gpu.arch] * (
        _STEP_PER_INSTRUCTION * instructions + _STEP_PER_TOKEN_BYTE * 2 * depth * config.tile_n
    )
    latency = _CTA + _DECODE_LOAD * own_steps / min(config.stages, own_steps) + _STEP_STRETCH * step * own_steps
    busy = bottleneck(
        4,
        latency * ceil(ctas / config.ctas_per_sm(weights)),
        ctas * (steps * step + _CTA_PER_WARP * config.warps),
        _dram_us(weights, problem, gpu),
    )
    return _DECODE_LAUNCH + busy + _TAIL * blocks


def dequantising_instructions(weights: WeightFormat) -> float:
    """To dequantise a thread's eight weights for one MMA."""
    convert = {WeightType.INT4: 9, WeightType.INT8: 12, WeightType.FP8: 16}[weights.dtype]
    if not weights.group_size:
        return convert
    scale = 8 if weights.scale_dtype is DType.FP32 else 4 * (weights.zeros is not Zeros.NONE)
    return convert + scale + 100 * weights.extra_tensors / weights.group_size  # each group's sides are read first


def _dram_us(weights: WeightFormat, problem: Problem, gpu: Gpu) -> float:
    weight_bytes = problem.n * (weights.code_bytes(problem.k) + weights.side_bytes(problem.k))
    return weight_bytes / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY)
