"""The lean kernel for a few tokens, on every arch. It reads the weight straight into registers, for `mma.sync`.

The cost models' constants are fitted to H200 timings; see docs/tuning.md.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, starmap
from math import ceil

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import groups, lean
from cutlass_backend.kernels.config import Config, bottleneck
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Kind, Problem, Prologue, WeightFormat
from cutlass_backend.spec.tags import quoted

_REGISTERS_PER_SM = 65536
_MAX_STATIC_SHARED_BYTES = 48 * 1024
_MMA_COLUMNS = 8
_LONGEST_STEP, _TOKEN_PADDING = 128, 64
_PROLOGUE_REGISTERS = 80  # the least that a thread gets in a kernel with a prologue

# For a dense weight, taller tiles and fewer stages read DRAM worse, and with more tokens WGMMA is faster.
_DENSE_CONFIGS = ((16, 8, 8, 4), (8, 8, 16, 4), (8, 8, 8, 4), (16, 16, 8, 4))  # the first wins ties
_GROUPED_DENSE_CONFIGS = (*_DENSE_CONFIGS, (8, 8, 4, 4), (16, 8, 4, 4))  # experts have short rows
_QUANTISED_TILES = ((16, 4), (16, 8), (32, 8), (16, 16), (32, 16), (32, 32))
_MAX_REGISTERS = {4: 208, 8: 208, 16: 104}  # by warps; with more, the estimate's error would spill

_MOST_ROWS_PER_GROUP = 16
_GROUPED_REGISTERS = 8
_FIND_TILE = 0.7  # the microseconds before a grouped CTA's first load
_GROUPED_CTA = 1.5  # that each quantised one takes beyond its steps
_FIND_TILE_DEPTH = 130  # DRAM idles for as long as it takes to read that much of K
_GROUPED_LAST_WAVE = 0.52
_GROUPED_SLOWDOWN = 0.99

# With a dense weight. Times are in microseconds.
_DENSE_LAUNCH = 2.24
_DENSE_LOAD = 0.673  # of all the steps that a warp keeps in flight
_DENSE_STEP_DEPTH = 32
_DENSE_DRAM_EFFICIENCY = 0.905
_SLOWDOWN_PER_TOKEN = 0.006  # since every CTA reads each token again

# With a quantised weight, in microseconds. A step is one warp's, over 16 rows.
_LAUNCH = 1.55
_LAST_WAVE = 0.231  # for each 16 rows of the last CTAs, which leave DRAM idle
_CTA = 0.194
_CTA_PER_WARP = 0.03
_LOAD = 0.45
_STEP_STRETCH = 6.87  # how much longer one warp takes over a step than it occupies the SM
_STEP_PER_INSTRUCTION = 2.09e-4
_STEP_PER_TOKEN_BYTE = 1.08e-5
_STEP_PER_FOLD = 2.67e-3  # for a tile narrower than the MMA, whose spare columns take more of K
_IDLE_TOKEN_SHARE = 0.238  # of a token's cost, for a column that has none
_STEP_SLOWDOWN = 1.25  # on other archs, where the rival kernel's model has an A100's clock

# In microseconds. Each CTA on an SM repeats a prologue.
_PROLOGUE = 0.32
_PROLOGUE_PER_ELEMENT = 1.22e-4


@dataclass(frozen=True)
class DecodeConfig(Config):
    """The weight is the MMA's left operand. The `warps` divide K, and each keeps `stages` steps in flight."""

    warps: int
    stages: int
    separate_norm: bool = False  # otherwise every CTA repeats any prologue

    FAMILY = Family.LEAN
    ARCHS = tuple(Arch)
    JSON_KEY = "decode"
    NAME_FORMAT = ("decode_{tile_m}x{tile_n}_w{warps}_s{stages}", "separate_norm")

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

    def has_separate_norm(self, spec: GemmSpec) -> bool:
        return self.separate_norm

    def fused_prologue(self, spec: GemmSpec) -> Prologue | None:
        return None if self.separate_norm else spec.prologue

    def ctas_per_sm(self, spec: GemmSpec) -> int:
        registers = self.registers(spec.weights) + _GROUPED_REGISTERS * spec.grouped
        if self.fused_prologue(spec):
            registers = max(registers, _PROLOGUE_REGISTERS)
        return max(1, _REGISTERS_PER_SM // (self.threads * registers))

    def token_bytes(self, spec: GemmSpec, problem: Problem) -> int:
        """The shared memory of a fused prologue, as in decode_launcher.h."""
        rows = min(problem.m, self.tile_n) + prologue.has_weight if (prologue := self.fused_prologue(spec)) else 0
        return rows * (2 * (problem.k + -problem.k % _LONGEST_STEP) + _TOKEN_PADDING)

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

    def can_run(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        return self.token_bytes(spec, problem) <= gpu.shared_bytes - _MAX_STATIC_SHARED_BYTES

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        if self.tile_m < 16 if spec.weights else self.tile_n < _MMA_COLUMNS:
            return "only a dense weight has tiles of 8 rows, and only a quantised one has tiles of 4 tokens"
        if self.separate_norm and (not spec.prologue or spec.prologue.quantizes):
            return "a separate norm needs a prologue that does not quantise"
        if self.fused_prologue(spec) and self.tile_n > min(self.warps, _MMA_COLUMNS):
            return f"with a fused prologue, a tile has at most {_MMA_COLUMNS} tokens, and a warp for each"
        return None

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["DecodeConfig"]:
        if not spec.prologue:
            return cls._plain_configs(spec, problem)
        configs = cls._quantised_configs(spec.weights) if spec.weights else starmap(cls, _DENSE_CONFIGS)
        # A narrower tile only saves loads of tokens, which are cheap from shared memory.
        fused = [x for x in configs if x.tile_n == _MMA_COLUMNS and x.can_run(spec, problem, gpu)]
        return fused + [replace(x, separate_norm=True) for x in cls._plain_configs(spec, problem)]

    @classmethod
    def _plain_configs(cls, spec: GemmSpec, problem: Problem) -> Iterable["DecodeConfig"]:
        if spec.weights:
            return cls._quantised_configs(spec.weights)
        if spec.grouped:
            has_few_rows = problem.m <= _MOST_ROWS_PER_GROUP * groups.active_groups(problem)
            return [cls(*fields) for fields in _GROUPED_DENSE_CONFIGS if has_few_rows]
        # One tile, which M nearly fills.
        return (x for x in starmap(cls, _DENSE_CONFIGS) if 0 <= x.tile_n - problem.m < _MMA_COLUMNS)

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
        return 1.02 if self.separate_norm == chosen.separate_norm else 1

    # Cost model

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        prologue_us = self._prologue_us(spec, problem, gpu) if spec.prologue else 0
        problem = problem._replace(k=problem.k * (1 + spec.gated))  # the warps divide a second weight as they divide K
        across = groups.token_tiles(problem, self.tile_n) if spec.grouped else ceil(problem.m / self.tile_n)
        if spec.weights:
            return prologue_us + self._quantised_us(spec, spec.weights, problem, across, gpu)
        return prologue_us + self._dense_us(spec, problem, across, gpu)

    def _prologue_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        if self.separate_norm:
            return lean.separate_norm_us(spec, problem, gpu)
        ctas = min(self.ctas_per_sm(spec), ceil(problem.n / self.tile_m / gpu.sms))
        return _PROLOGUE + _PROLOGUE_PER_ELEMENT * ctas * problem.k * min(problem.m, self.tile_n)

    def _dense_us(self, spec: GemmSpec, problem: Problem, across: float, gpu: Gpu) -> float:
        waves = ceil(ceil(problem.n / self.tile_m) * across / (gpu.sms * self.ctas_per_sm(spec)))
        loads = ceil(problem.k / (_DENSE_STEP_DEPTH * self.warps * self.stages))
        dram_us = 2 * problem.n * problem.k * across / (gpu.peak_bytes_per_us * _DENSE_DRAM_EFFICIENCY)
        if spec.grouped:
            latency = waves * (loads * _DENSE_LOAD + _FIND_TILE)
            slowdown = _GROUPED_SLOWDOWN + _FIND_TILE_DEPTH / problem.k + _SLOWDOWN_PER_TOKEN * problem.m / across
            return _DENSE_LAUNCH + _FIND_TILE / 2 + bottleneck(4, latency, dram_us * slowdown)
        return _DENSE_LAUNCH + max(waves * loads * _DENSE_LOAD, dram_us * (1 + _SLOWDOWN_PER_TOKEN * problem.m))

    def _quantised_us(self, spec: GemmSpec, weights: WeightFormat, problem: Problem, across: float, gpu: Gpu) -> float:
        grouped = spec.grouped
        ctas = ceil(ceil(problem.n / self.tile_m) * across / gpu.sms)  # on the busiest SM
        depth = 512 // weights.bits
        steps, blocks = ceil(problem.k / depth), self.tile_m // 16
        warp_steps = ceil(steps / self.warps)

        tokens = self.tile_n - (1 - _IDLE_TOKEN_SHARE) * max(self.tile_n - problem.m, 0)
        instructions = (
            blocks * depth / 16 * (lean.dequantising_instructions(weights) + ceil(self.tile_n / _MMA_COLUMNS))
        )
        step = _STEP_PER_INSTRUCTION * instructions + _STEP_PER_TOKEN_BYTE * 2 * depth * tokens
        step += _STEP_PER_FOLD * blocks * (self.tile_n < _MMA_COLUMNS)
        step *= 1 if gpu.arch is Arch.SM90 else _STEP_SLOWDOWN
        latency = _CTA + _LOAD * warp_steps / min(self.stages, warp_steps) + _STEP_STRETCH * step * warp_steps
        busy = bottleneck(
            4,
            (latency + _GROUPED_CTA * grouped) * ceil(ctas / self.ctas_per_sm(spec)),
            ctas * (steps * step + _CTA_PER_WARP * self.warps),
            lean.quantised_dram_us(weights, problem, gpu) * (groups.active_groups(problem) if grouped else 1),
        )
        return _LAUNCH + busy + (_GROUPED_LAST_WAVE if grouped else _LAST_WAVE) * blocks

    def render(self, spec: GemmSpec, arch: Arch, name: str) -> NvrtcSources:
        return lean.render("sm80/decode", self, spec, arch, name)
