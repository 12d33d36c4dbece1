"""The cost model of the lean sm90 GEMMs. Each mainloop supplies its `Latencies`, and its times for K and for memory."""

from functools import lru_cache
from math import ceil, gcd
from typing import TYPE_CHECKING, NamedTuple

from cutlass_backend.kernels import groups, lean
from cutlass_backend.kernels.config import bottleneck
from cutlass_backend.spec import Call, GemmSpec, Gpu, Problem
from cutlass_backend.spec.functions import FUNCTIONS

if TYPE_CHECKING:
    from cutlass_backend.kernels.sm90.wgmma import WgmmaConfig

IDLE_STAGES = 1.5  # stages that are being read or released, and so hide no load
_MOST_PIECES = 8  # of a tile, in stream-K; as in gemm_launcher.h
_BYTES_PER_US_PER_SM = 8e4  # that one SM can load

# Of grouped GEMMs, fitted to H200 timings of the experts of Qwen3-30B-A3B and Mixtral.
_GROUPED_LAUNCH_US = 2.46
_GATHER_US = 0.367
_GROUPED_EPILOGUE_US = 0.51
_GROUPED_US_PER_ACCUMULATOR = 0.0122
_GROUPED_MATH_SHARE = 0.98
_GROUPED_DRAM_SLOWDOWN = 1.06
_DRAM_RUN_OVERHEAD_BYTES = 9.91
_STAGE_US = 0.113
_BOX_US = 0.0101
_ROW_US = 0.0105
_COPY_US = 0.0163
_GATHERED_SCALE_US = 0.00185

# The epilogue's cost, which is counted rather than fitted.
_CYCLES_PER_US = 1100  # that a lone warp gets to use, in code that runs once
_EXPOSED_SHARE = 0.35  # of an overlapped epilogue, which still takes power and issue slots
_CYCLES_PER_BYTE = 3  # of a full input, or of outputs beyond the usual two bytes
_TRANSPOSE_CYCLES = 4  # for a swapped tile to transpose a full input of 16 bits
_MAX_EPILOGUE_REGISTERS = 144  # so that some tiles always remain


class Latencies(NamedTuple):
    """The times around the mainloop, in microseconds."""

    launch: float
    cluster_launch: float
    unhidden_setup: float  # when there is no room to start beside the previous kernel
    shared_sm: float  # when two CTAs of one launch share an SM
    epilogue: float
    epilogue_per_accumulator: float
    epilogue_per_subtile: float
    reduction_per_element: float
    next_split_wave: float  # split-K clusters are not persistent
    stream_k: float
    stream_k_slowdown: float  # a share: CTAs that are not in step along K share fewer reads in L2
    stream_k_per_element: float  # of each partial tile that a CTA adds to its own


class Grid(NamedTuple):
    """A problem in the MMA's frame. `down` and `across` count tiles, and a cluster's tiles count as one."""

    rows: int
    cols: int
    down: int
    across: int
    waves: int


class EpilogueCost(NamedTuple):
    """What an epilogue adds to a kernel, beyond the bias that the fitted cost models include."""

    cycles_per_accumulator: float
    transpose_cycles: float  # more for each accumulator, if the operands are swapped
    registers: int  # for about two epilogue subtiles of each full input, and one of each further output


@lru_cache(maxsize=256)
def counted_epilogue(spec: GemmSpec, has_tma_residual: bool) -> EpilogueCost:
    """A residual that is loaded by TMA costs half the cycles, fewer registers, and no transpose."""
    epilogue = spec.epilogue
    calls = sum(FUNCTIONS[node.function].cycles for node in set(epilogue.nodes()) if isinstance(node, Call))
    widths = [x.dtype.bytes for x in epilogue.inputs if all(x.broadcast.varies)]
    read, written = sum(widths), sum(output.bytes for output in lean.outputs(spec)) - 2
    cycles = max(calls - 1, 0) + _CYCLES_PER_BYTE * (read - has_tma_residual + written)
    transposes, weights = widths.count(2) - has_tma_residual, 1 + spec.gated
    registers = min(16 * read - 8 * has_tma_residual + 8 * written, _MAX_EPILOGUE_REGISTERS)
    return EpilogueCost(cycles / weights, _TRANSPOSE_CYCLES * transposes / weights, registers)


def estimate_us(config: "WgmmaConfig", spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
    if spec.grouped:
        return _grouped_us(config, spec, problem, gpu)
    if spec.grouped_k:
        problem = problem._replace(k=ceil(problem.k / problem.batches) + config.tile_k // 2)
    problem = joined_along_n(spec, problem)
    grid = grid_of(config, problem, gpu)
    gemm_us, cost = _gemm_us(config, problem, grid, gpu), epilogue_cost(config, spec)
    tile_us = (cost.cycles_per_accumulator + config.swap * cost.transpose_cycles) * config.accumulators / _CYCLES_PER_US
    if not config.pingpong:
        return gemm_us + grid.waves * tile_us * config.consumers
    # All but the last epilogue run under the other warpgroup's MMAs, for as long as those last.
    return gemm_us + (tile_us + (grid.waves - 1) * max(tile_us - gemm_us / grid.waves, _EXPOSED_SHARE * tile_us))


def _grouped_us(config: "WgmmaConfig", spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
    tokens, channels = config.result_tile(spec)
    along_n = config.cluster_size if config.multicasts_a else 1
    token_tiles = groups.token_tiles(problem, tokens * config.cluster_size // along_n)
    ctas = token_tiles * ceil(problem.n / (channels * along_n)) * config.cluster_size
    waves = ctas / gpu.sms + 0.5 if ctas > gpu.sms else 1
    resident, k_tiles = min(config.ctas_per_sm, ceil(waves)), ceil(problem.k / config.tile_k)

    extra = epilogue_cost(config, spec).cycles_per_accumulator / _CYCLES_PER_US
    epilogue = _GROUPED_EPILOGUE_US + config.accumulators * (
        _GROUPED_US_PER_ACCUMULATOR + extra * (1 if config.pingpong else config.consumers)
    )
    math_us = _GROUPED_MATH_SHARE * config.k_tile_times[resident]
    k_tile_us = bottleneck(4, math_us, _producer_us(config, spec) / resident)
    sm_us = waves * k_tiles * k_tile_us + (waves - 1) * epilogue * (_EXPOSED_SHARE if config.pingpong else 1)

    row_bytes, weights = problem.k * config.element_bytes, spec.weights
    channel_bytes = weights.code_bytes(problem.k) + weights.scale_bytes(problem.k) if weights else row_bytes
    weight_bytes = groups.active_groups(problem) * problem.n * (1 + spec.gated) * channel_bytes
    dram_us = (weight_bytes + problem.m * (row_bytes + 2 * problem.n)) / gpu.peak_bytes_per_us
    run_bytes = channel_bytes / k_tiles  # that a stage reads of each channel
    dram_us *= _GROUPED_DRAM_SLOWDOWN + _DRAM_RUN_OVERHEAD_BYTES / run_bytes
    tile_bytes = channels * (1 + spec.gated) * channel_bytes * along_n / config.cluster_size
    tile_bytes += min(tokens, problem.m / token_tiles) * row_bytes / along_n
    load_us = waves * tile_bytes / _BYTES_PER_US_PER_SM
    return _GROUPED_LAUNCH_US + _GATHER_US * spec.gathered + bottleneck(5, sm_us, load_us, dram_us) + epilogue


def _producer_us(config: "WgmmaConfig", spec: GemmSpec) -> float:
    """The time that a grouped kernel's producer takes to issue one stage's loads."""
    if spec.weights:
        boxes = (1 + spec.gated) * (1 + spec.b.extra_tensors * bool(spec.weights.group_size))
    else:
        boxes = config.panels * (config.tile_m // 8 if config.interleaves(spec) else 1 + spec.gated)
    producers = config.threads - 128 * config.consumers
    rows = config.copies_tokens * config.output_tile[0] * 8 / producers  # for each thread
    scales = config.gathered * config.block_scaled * config.output_tile[0]
    return _STAGE_US + _BOX_US * boxes + rows * (_ROW_US + _COPY_US * config.panels) + _GATHERED_SCALE_US * scales


def grid_of(config: "WgmmaConfig", problem: Problem, gpu: Gpu) -> Grid:
    rows, cols = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
    down, across = ceil(rows / (config.tile_m * config.cluster_m)), ceil(cols / (config.tile_n * config.cluster_n))
    # A cluster cannot span GPCs, so those larger than a pair strand about one SM in eleven.
    sms = gpu.sms if config.cluster_size <= 2 else gpu.sms * 10 // 11 - (config.cluster_size % 2)
    return Grid(rows, cols, down, across, ceil(down * across * problem.batches / max(1, sms // config.cluster_size)))


def _gemm_us(config: "WgmmaConfig", problem: Problem, grid: Grid, gpu: Gpu) -> float:
    """The time with no more of an epilogue than a bias."""
    costs, waves, ctas_per_sm = config.LATENCIES, grid.waves, config.ctas_per_sm
    epilogue = costs.epilogue + costs.epilogue_per_accumulator * config.accumulators
    epilogue += costs.epilogue_per_subtile * config.blocks * config.tile_n / gcd(config.tile_n, 64)
    if config.split_k > 1:
        resident = min(ctas_per_sm, waves)
        epilogue += costs.reduction_per_element * config.tile_m * config.tile_n
        between_tiles = (epilogue + costs.next_split_wave) * (ceil(waves / resident) - 1)
    else:
        resident, between_tiles = 1, 0 if config.pingpong else epilogue * (waves - 1)
    k_tiles: float = waves * ceil(problem.k / (config.tile_k * config.split_k))
    if config.stream_k:
        share = max(grid.down * grid.across * config.cluster_size / gpu.sms, 1 / _MOST_PIECES)
        k_tiles = ceil(share * ceil(problem.k / config.tile_k))
        between_tiles += costs.stream_k + costs.stream_k_per_element * config.tile_m * config.tile_n * ceil(1 / share)
        k_tiles *= 1 + costs.stream_k_slowdown * (min(grid.down, grid.across) > 1)

    busy = bottleneck(4, k_tiles * config.k_tile_times[resident] + between_tiles, *config.memory_us(problem, grid, gpu))
    launch = costs.launch + costs.cluster_launch * (config.cluster_size > 1)
    return launch + costs.unhidden_setup * (ctas_per_sm == 1) + costs.shared_sm * (resident > 1) + busy + epilogue


def epilogue_cost(config: "WgmmaConfig", spec: GemmSpec) -> EpilogueCost:
    cost = counted_epilogue(spec, False)
    return counted_epilogue(spec, True) if cost.registers and config.tma_residual(spec) else cost


def joined_along_n(spec: GemmSpec, problem: Problem) -> Problem:
    """A gated GEMM has the tiles of one whose two weights are joined along N."""
    return problem._replace(n=2 * problem.n) if spec.gated else problem
