"""The lean kernel for a few tokens, on every arch. It reads the weight straight into registers, for `mma.sync`.

The cost models' constants come from H100 timings, on shapes outside the benchmark suite.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import ceil

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import groups, lean
from cutlass_backend.kernels.config import Config, bottleneck
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Kind, Problem, WeightFormat
from cutlass_backend.spec.tags import quoted

_REGISTERS_PER_SM = 65536
_MAX_STATIC_SHARED_BYTES = 48 * 1024
_MMA_COLUMNS = 8

# For a dense weight, taller tiles and fewer stages read DRAM worse, and with more tokens WGMMA is faster.
_DENSE_CONFIGS = ((8, 8, 16, 4), (8, 8, 8, 4), (16, 8, 8, 4), (16, 16, 8, 4))
_GROUPED_DENSE_CONFIGS = (*_DENSE_CONFIGS, (8, 8, 4, 4), (16, 8, 4, 4))  # experts have short rows
_QUANTISED_TILES = ((16, 4), (16, 8), (32, 8), (16, 16), (32, 16), (32, 32))
_MAX_REGISTERS = {4: 208, 8: 208, 16: 104}  # by warps; with more, the estimate's error would spill

_MOST_ROWS_PER_GROUP = 16
_GROUPED_REGISTERS = 8
_FIND_TILE = 0.7  # the microseconds before a grouped CTA's first load
_GROUPED_SLOWDOWN, _FIND_TILE_DEPTH = (
    1.045,
    130,
)  # on an H200; DRAM idles for as long as it takes to read that much of K

# With a dense weight. Times are in microseconds.
_DENSE_LAUNCH = 1.8
_DENSE_LOAD = 0.7  # of all the steps that a warp keeps in flight
_DENSE_STEP_DEPTH = 32
_DENSE_DRAM_EFFICIENCY = 0.955
_SLOWDOWN_PER_TOKEN = 0.004  # since every CTA reads each token again

# With a quantised weight, in microseconds. A step is one warp's, over 16 rows.
_LAUNCH = 0.975
_LAST_WAVE = 0.521  # for each 16 rows of the last CTAs, which leave DRAM idle
_CTA, _CTA_PER_WARP = 1.02, 0.0371
_LOAD = 0.483
_STEP_STRETCH = 4.4  # how much longer one warp takes over a step than it occupies the SM
_STEP_PER_INSTRUCTION = 2.11e-4
_STEP_PER_TOKEN_BYTE = 1.40e-5
_STEP_SLOWDOWN = 1.25  # on other archs, where the rival kernel's model has an A100's clock


@dataclass(frozen=True)
class DecodeConfig(Config):
    """The weight is the MMA's left operand. The `warps` divide K, and each keeps `stages` steps in flight."""

    warps: int
    stages: int

    FAMILY = Family.LEAN
    ARCHS = tuple(Arch)
    JSON_KEY = "decode"
    NAME_FORMAT = ("decode_{tile_m}x{tile_n}_w{warps}_s{stages}",)

    def why_invalid(self) -> str | None:
        allowed = {"tile_m": (8, 16, 32), "tile_n": (4, 8, 16, 32), "warps": (4, 8, 16), "stages": (1, 2, 3, 4)}
        for name, values in allowed.items():
            if (value := getattr(self, name)) not in values:
                return f"{name} must be one of {values}, not {quoted(value)}"
        if 4 * self.warps * max(self.tile_n, _MMA_COLUMNS) * (self.tile_m + 4) > _MAX_STATIC_SHARED_BYTES:
            return "its partial sums do not fit in shared memory"
        return None

    # Resources

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def registers(self, weights: WeightFormat | None) -> int:
        """About what a thread needs. Left alone, the compiler takes more, and fewer loads are in flight."""
        rows = self.tile_m // 8
        scales = rows * weights.scale_bytes(1) // 4 if weights and weights.group_size else 0
        per_step = 4 * rows + scales + self.tile_n * 8 // (weights.bits if weights else 16)
        if weights:
            fixed = 20 + rows * (8 + 4 * ceil(self.tile_n / _MMA_COLUMNS))
        else:
            fixed = 24 + 2 * rows + max(rows, 2) * self.tile_n // 4
        registers = fixed + self.stages * per_step
        return registers + -registers % 8

    def ctas_per_sm(self, weights: WeightFormat | None, grouped: bool = False) -> int:
        return max(1, _REGISTERS_PER_SM // (self.threads * (self.registers(weights) + _GROUPED_REGISTERS * grouped)))

    # Support

    @classmethod
    def accepts(cls, spec: GemmSpec) -> bool:
        return spec.kind in (Kind.PLAIN, Kind.GROUPED) and not (spec.sparse or spec.operands or spec.tf32)

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        lean.check_spec(spec, arch)
        if not (spec.a_is_k_major and spec.b_is_k_major):
            raise UnsupportedError("for the decode kernel, both operands must be contiguous along K")

    @classmethod
    def check_problem(cls, spec: GemmSpec, problem: Problem) -> None:
        lean.check_problem(spec, problem)

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        if self.tile_m < 16 if spec.weights else self.tile_n < _MMA_COLUMNS:
            return "only a dense weight has tiles of 8 rows, and only a quantised one has tiles of 4 tokens"
        return None

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["DecodeConfig"]:
        if spec.weights:
            return cls._quantised_configs(spec.weights)
        if spec.grouped:
            has_few_rows = problem.m <= _MOST_ROWS_PER_GROUP * groups.active_groups(problem)
            return [cls(*fields) for fields in _GROUPED_DENSE_CONFIGS if has_few_rows]
        configs = (cls(*fields) for fields in _DENSE_CONFIGS)
        return (x for x in configs if 0 <= x.tile_n - problem.m < _MMA_COLUMNS)  # one tile that M nearly fills

    @classmethod
    @cache
    def _quantised_configs(cls, weights: WeightFormat) -> tuple["DecodeConfig", ...]:
        configs = []
        for tile, warps, stages in product(_QUANTISED_TILES, (4, 8, 16), (1, 2, 3, 4)):
            with suppress(SpecError):
                config = cls(*tile, warps, stages)
                if 8 <= warps * stages <= 32 and config.registers(weights) <= _MAX_REGISTERS[warps]:
                    configs.append(config)
        return tuple(configs)

    def similarity_penalty(self, spec: GemmSpec, chosen: "DecodeConfig") -> float:
        return 1.02

    # Cost model

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        problem = problem._replace(k=problem.k * (1 + spec.gated))  # the warps divide a second weight as they divide K
        across = groups.token_tiles(problem, self.tile_n) if spec.grouped else ceil(problem.m / self.tile_n)
        if spec.weights:
            return self._quantised_us(spec.weights, spec.grouped, problem, across, gpu)
        return self._dense_us(spec.grouped, problem, across, gpu)

    def _dense_us(self, grouped: bool, problem: Problem, across: float, gpu: Gpu) -> float:
        waves = ceil(ceil(problem.n / self.tile_m) * across / (gpu.sms * self.ctas_per_sm(None, grouped)))
        loads = ceil(problem.k / (_DENSE_STEP_DEPTH * self.warps * self.stages))
        dram_us = 2 * problem.n * problem.k * across / (gpu.peak_bytes_per_us * _DENSE_DRAM_EFFICIENCY)
        if grouped:
            latency = waves * (loads * _DENSE_LOAD + _FIND_TILE)
            slowdown = _GROUPED_SLOWDOWN + _FIND_TILE_DEPTH / problem.k + _SLOWDOWN_PER_TOKEN * problem.m / across
            return _DENSE_LAUNCH + _FIND_TILE / 2 + bottleneck(4, latency, dram_us * slowdown)
        return _DENSE_LAUNCH + max(waves * loads * _DENSE_LOAD, dram_us * (1 + _SLOWDOWN_PER_TOKEN * problem.m))

    def _quantised_us(self, weights: WeightFormat, grouped: bool, problem: Problem, across: float, gpu: Gpu) -> float:
        ctas = ceil(ceil(problem.n / self.tile_m) * across / gpu.sms)  # on the busiest SM
        depth = 512 // weights.bits
        steps, blocks = ceil(problem.k / depth), self.tile_m // 16
        warp_steps = ceil(steps / self.warps)

        instructions = (
            blocks * depth / 16 * (lean.dequantising_instructions(weights) + ceil(self.tile_n / _MMA_COLUMNS))
        )
        step = _STEP_PER_INSTRUCTION * instructions + _STEP_PER_TOKEN_BYTE * 2 * depth * self.tile_n
        step *= 1 if gpu.arch is Arch.SM90 else _STEP_SLOWDOWN
        latency = _CTA + _LOAD * warp_steps / min(self.stages, warp_steps) + _STEP_STRETCH * step * warp_steps
        busy = bottleneck(
            4,
            (latency + _FIND_TILE * grouped) * ceil(ctas / self.ctas_per_sm(weights, grouped)),
            ctas * (steps * step + _CTA_PER_WARP * self.warps),
            lean.quantised_dram_us(weights, problem, gpu) * (groups.active_groups(problem) if grouped else 1),
        )
        return _LAUNCH + busy + _LAST_WAVE * blocks

    def render(self, spec: GemmSpec, arch: Arch, name: str) -> NvrtcSources:
        return lean.render("sm80/decode", self, spec, arch, name)
