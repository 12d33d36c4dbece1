"""Estimates a kernel's time, well enough to choose the few that are worth a minute's build.

The constants are round figures for an H100, not fits.
"""

from math import ceil
from typing import NamedTuple

from cutlass_backend.kernels.kernel import Config
from cutlass_backend.kernels.lean.waves import bottleneck
from cutlass_backend.kernels.stock.sm90 import space
from cutlass_backend.kernels.stock_sm90_config import StockSm90Config
from cutlass_backend.spec import Call, GemmSpec, Gpu, Problem

# Rates, per microsecond.
_FMAS_PER_SM = 3.3e6  # of dense 16-bit operands
_SHARED_BYTES_PER_SM = 3.5e5  # written and read
_CONVERSIONS_PER_WARPGROUP = 2e4
_L2_BYTES_PER_SM = 7e4
_DRAM_EFFICIENCY = 0.92

# Latencies, in microseconds.
_LAUNCH = 3.0
_CLUSTER_LAUNCH = 0.3
_LOAD = 0.6
_STEP = 0.08
_WORKSPACE_CLEARING = 2.0
_HANDOVER, _HANDOVER_PER_ACCUMULATOR = 0.7, 0.03  # of a partial sum, from one CTA to the next
_EPILOGUE, _EPILOGUE_PER_ACCUMULATOR, _ACTIVATION_PER_ACCUMULATOR = 0.3, 0.012, 0.02

_CHEAP_FUNCTIONS = ("add", "mul", "relu", "to_bf16", "to_fp16")
_FEWEST_STREAMED_STEPS = 8  # that CUTLASS gives to one CTA


class Work(NamedTuple):
    """How it falls to CTAs. `down` and `across` count tiles in the MMA's frame, padded to whole clusters."""

    down: int
    across: int
    steps: int  # of one tile
    ctas: int
    is_streamed: bool

    @property
    def waves(self) -> int:
        return ceil(self.down * self.across / self.ctas)


def work(config: StockSm90Config, problem: Problem, gpu: Gpu) -> Work:
    rows, cols = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
    down = ceil(rows / (config.tile_m * config.cluster_m)) * config.cluster_m
    across = ceil(cols / (config.tile_n * config.cluster_n)) * config.cluster_n
    tiles, steps = down * across, ceil(problem.k / config.tile_k)
    # CUTLASS streams only when the last wave is less than half full.
    is_streamed = config.stream_k and 0 < 2 * (tiles % gpu.sms) < gpu.sms and steps > _FEWEST_STREAMED_STEPS
    units = tiles * steps // _FEWEST_STREAMED_STEPS if is_streamed else tiles
    return Work(down, across, steps, min(gpu.sms, units), is_streamed)


def estimate_us(spec: GemmSpec, config: Config, problem: Problem, gpu: Gpu) -> float:
    assert isinstance(config, StockSm90Config)
    shares = work(config, problem, gpu)
    tiles_per_cta = shares.down * shares.across / shares.ctas if shares.is_streamed else shares.waves
    mainloop, epilogue = shares.steps * _step_us(spec, config), _epilogue_us(spec, config)
    # With pingpong, one warpgroup's epilogue hides behind the other's mainloop.
    exposed = max(0, epilogue - mainloop) if config.pingpong else epilogue
    busy = tiles_per_cta * mainloop + (shares.waves - 1) * exposed

    a, b = space.line_bytes(spec, problem.k)
    memory = (problem.m * a + problem.n * b) / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY)
    total = _LAUNCH + _CLUSTER_LAUNCH * (config.cluster_size > 1) + bottleneck(4, busy, memory) + epilogue
    if shares.is_streamed:
        handover = _HANDOVER + _HANDOVER_PER_ACCUMULATOR * config.accumulators
        total += _WORKSPACE_CLEARING + ceil(1 / tiles_per_cta) * handover
    return total


def _step_us(spec: GemmSpec, config: StockSm90Config) -> float:
    """One stage of the mainloop, on one SM."""
    a, b = space.line_bytes(spec, config.tile_k)
    left, right = (config.tile_m * (b if config.swap else a), config.tile_n * (a if config.swap else b))
    read = left + right * config.tile_m / 64  # each WGMMA reads the whole right side
    speedup = (2 if spec.sparse else 1) * (2 if spec.operands else 1)
    conversions = config.tile_m * config.tile_k if spec.weights else 0
    return bottleneck(
        3,
        config.tile_m * config.tile_n * config.tile_k / (_FMAS_PER_SM * speedup),
        (left + right + read) / _SHARED_BYTES_PER_SM,
        (left / config.cluster_n + right / config.cluster_m) / _L2_BYTES_PER_SM,
        conversions / (_CONVERSIONS_PER_WARPGROUP * config.warpgroups_per_tile),
        _LOAD / (space.stages(spec, config) - 1.5),  # the stages being read or released hide no load
        _STEP,
    )


def _epilogue_us(spec: GemmSpec, config: StockSm90Config) -> float:
    activations = sum(isinstance(x, Call) and x.function not in _CHEAP_FUNCTIONS for x in spec.epilogue.nodes())
    return _EPILOGUE + config.accumulators * (_EPILOGUE_PER_ACCUMULATOR + activations * _ACTIVATION_PER_ACCUMULATOR)
