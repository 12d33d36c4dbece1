"""The lean sm80 GEMM for dense, W4A16, W8A16 and 2:4 weights: a `cp.async` pipeline that feeds `mma.sync`.

Blackwell runs it too. The cost model uses the published rates of an A100's SM. Nothing in it is fitted to timings.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product
from math import ceil, gcd, prod

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import groups, lean
from cutlass_backend.kernels.config import Config, bottleneck
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Problem
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_CHUNK_DEPTH = 32  # how much of K a warp multiplies at once
_STAGE_ALIGNMENT = 128
_RESERVED_SHARED_BYTES = 1024  # for each CTA

_SEARCHED_TILES = tuple(product((16, 32, 64, 128, 256), (8, 16, 32, 48, 64, 96, 128, 192, 256), (64, 128, 256)))
_SEARCHED_WARPS = tuple(warps for warps in product((1, 2, 4, 8), (1, 2, 4), (1, 2, 4, 8)) if prod(warps) in (4, 8))
_SEARCHED_STAGES = range(3, 7)
_MIN_STAGE_BYTES = 4 * 1024  # smaller stages cost barriers
_MAX_CHUNKS = 4  # for a warp in one stage; more only make the loop longer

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

_LOAD_CLOCKS, _BARRIER_CLOCKS, _EPILOGUE_CLOCKS = 800, 60, 700
_INSTRUCTIONS_PER_K_TILE, _INSTRUCTIONS_PER_COPY = 20, 5  # of one warp


@dataclass(frozen=True)
class AmpereConfig(Config):
    """The weight is the MMA's left operand. The warps divide the tile along all three of its extents."""

    tile_k: int
    stages: int
    warps_m: int
    warps_n: int
    warps_k: int

    FAMILY = Family.LEAN
    ARCHS = (Arch.SM80, Arch.SM100, Arch.SM120)
    JSON_KEY = "ampere"
    NAME_FORMAT = ("async_{tile_m}x{tile_n}x{tile_k}_w{warps_m}x{warps_n}x{warps_k}_s{stages}",)

    def why_invalid(self) -> str | None:
        rules = {
            "tile_m must be 16, 32, 64, 128 or 256": self.tile_m in (16, 32, 64, 128, 256),
            "tile_k must be 64, 128 or 256": self.tile_k in (64, 128, 256),
            "there must be 2 to 8 stages": 2 <= self.stages <= 8,
            "there must be 4 or 8 warps": self.warps in (4, 8),
            "a warp's part of the tile must be a multiple of 16x8x32": not (
                self.tile_m % (16 * self.warps_m)
                or self.tile_n % (8 * self.warps_n)
                or self.tile_k % (_CHUNK_DEPTH * self.warps_k)
            ),
            "a warp's part of the tile must be at most 64x64, to fit in registers": max(self.warp_tile) <= 64,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)

    # Resources

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n * self.warps_k

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.tile_m // self.warps_m, self.tile_n // self.warps_n

    @property
    def accumulators(self) -> int:
        return prod(self.warp_tile) // 32

    @property
    def ctas_by_registers(self) -> int:
        """How many CTAs the compiler must leave room for on an SM, with 128 or 255 registers for each thread."""
        return (16 if self.accumulators <= 32 else 8) // self.warps

    def result_tile(self, spec: GemmSpec) -> tuple[int, int]:
        """Half of a gated tile comes from each weight."""
        return self.tile_n, self.tile_m // (1 + spec.gated)

    def weight_bytes(self, spec: GemmSpec) -> int:
        """What one stage holds of the weight, with any scales, zeros or metadata."""
        if spec.weights:
            return self.tile_m * lean.quantised_row_bytes(spec.weights, self.tile_k)
        return self.tile_m * (self.tile_k + self.tile_k // 8 if spec.sparse else 2 * self.tile_k)

    def stage_bytes(self, spec: GemmSpec) -> int:
        size = 2 * self.tile_n * self.tile_k + self.weight_bytes(spec)
        return size + -size % _STAGE_ALIGNMENT

    def shared_bytes(self, spec: GemmSpec) -> int:
        """The size of the pipeline, or of the accumulators that the epilogue stages in its place."""
        staged_columns = self.warps_k * self.warps_n * gcd(self.warp_tile[1], 32)
        return max(self.stages * self.stage_bytes(spec), staged_columns * (self.tile_m + 4) * 4)

    def ctas_per_sm(self, spec: GemmSpec, max_shared_bytes: int) -> int:
        """Zero if the kernel does not fit a GPU that allows one CTA this much shared memory."""
        fitting = (max_shared_bytes + _RESERVED_SHARED_BYTES) // (self.shared_bytes(spec) + _RESERVED_SHARED_BYTES)
        return min(self.ctas_by_registers, fitting)

    # Support

    @classmethod
    def accepts(cls, spec: GemmSpec) -> bool:
        return not spec.quantizes_activations

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        lean.check_spec(spec, arch, has_narrow_loads=not spec.is_compressed)
        if spec.is_compressed and not (spec.a_is_k_major and spec.b_is_k_major):
            raise UnsupportedError(f"on {arch}, with a compressed weight both operands must be contiguous along K")
        if spec.sparse and spec.gated:
            raise UnsupportedError("there are no gated kernels for 2:4 weights")

    @classmethod
    def check_problem(cls, spec: GemmSpec, problem: Problem) -> None:
        lean.check_problem(spec, problem)

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        """Whether it fits in shared memory depends on the arch, so `render` checks that."""
        if not spec.a_is_k_major and self.tile_n.bit_count() > 1:
            return "with a column-major a, tile_n must be a power of two"
        return None

    def can_run(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        return self.shared_bytes(spec) <= gpu.shared_bytes

    @property
    def is_batch_invariant(self) -> bool:
        return True

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["AmpereConfig"]:
        configs = cls._fitting_configs(spec, gpu.shared_bytes)
        if spec.grouped:
            return (x for x in configs if x.tile_n - 16 < groups.many_rows(problem))
        return (x for x in configs if not lean.is_too_wide(x.tile_n, ceil(problem.m / x.tile_n), problem.m))

    @classmethod
    @lru_cache(maxsize=64)
    def _fitting_configs(cls, spec: GemmSpec, max_shared_bytes: int) -> tuple["AmpereConfig", ...]:
        """Each tiling, with the longest pipeline for each number of CTAs that can share an SM."""
        longest = {}
        for tiling in cls._tilings():
            if tiling.stage_bytes(spec) >= _MIN_STAGE_BYTES and not tiling.why_unsupported(spec):
                for config in (replace(tiling, stages=stages) for stages in _SEARCHED_STAGES):
                    if not (ctas := config.ctas_per_sm(spec, max_shared_bytes)):
                        break
                    longest[tiling, ctas] = config
        return tuple(longest.values())

    @classmethod
    @cache
    def _tilings(cls) -> tuple["AmpereConfig", ...]:
        configs = []
        for tile, warps in product(_SEARCHED_TILES, _SEARCHED_WARPS):
            with suppress(SpecError):
                configs.append(cls(*tile, _SEARCHED_STAGES[0], *warps))
        return tuple(config for config in configs if config._uses_warps_well())

    def _uses_warps_well(self) -> bool:
        """Warps that divide the columns dequantise the same weights, and those that divide the rows repeat reads."""
        (rows, cols), chunks = self.warp_tile, self.tile_k // (_CHUNK_DEPTH * self.warps_k)
        return chunks <= _MAX_CHUNKS and (self.warps_n == 1 or cols > 32) and (self.warps_m == 1 or rows >= 32)

    def similarity_penalty(self, spec: GemmSpec, chosen: "AmpereConfig") -> float:
        same_tile = self.output_tile == chosen.output_tile
        return 1 + (0.02 + 0.04 * same_tile + 0.04 * (same_tile and self.warp_tile == chosen.warp_tile))

    # Cost model

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        down, weights = (
            ceil(problem.n * (1 + spec.gated) / self.tile_m),
            groups.active_groups(problem) if spec.grouped else 1,
        )
        across = groups.token_tiles(problem, self.tile_n) if spec.grouped else ceil(problem.m / self.tile_n)
        tiles, k_tiles = ceil(down * across / gpu.sms), ceil(problem.k / self.tile_k)  # on the busiest SM
        resident = min(tiles, self.ctas_per_sm(spec, gpu.shared_bytes) or 1)
        tokens = problem.m / across  # those past the edge are not loaded
        weight_bytes = self.weight_bytes(spec)
        copied_bytes = weight_bytes + 2 * tokens * self.tile_k

        overhead = _LOAD_CLOCKS + _EPILOGUE_CLOCKS + self.tile_m * self.tile_n * (1 + self.warps_k) / 2 / _OUTPUTS
        mainloop = bottleneck(
            4,
            tiles * k_tiles * self._k_tile_clocks(spec, copied_bytes, resident) / _CLOCKS_PER_US,
            down * across * k_tiles * copied_bytes / _L2_BYTES_PER_US,
            weights * down * k_tiles * weight_bytes / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
        )
        launch_us = _LAUNCH_US + lean.separate_norm_us(spec, problem, gpu)
        return launch_us + mainloop + ceil(tiles / resident) * overhead / _CLOCKS_PER_US

    def _k_tile_clocks(self, spec: GemmSpec, copied_bytes: float, resident: int) -> float:
        """The time for one iteration of the mainloop, on an SM where `resident` CTAs are running."""
        fmas = self.tile_m * self.tile_n * self.tile_k / (1 + spec.sparse)
        read_bytes = self.warps_n * self.weight_bytes(spec) + self.warps_m * 2 * self.tile_n * self.tile_k
        fragments = self.warps_n * self.tile_m // 16 * self.tile_k // _CHUNK_DEPTH
        copies = ALIGNMENT_BYTES // spec.alignment  # for each 16 bytes
        instructions = (
            fmas / (16 * 8 * 16)
            + (read_bytes + _INSTRUCTIONS_PER_COPY * copies * self.stage_bytes(spec)) / (32 * 16)
            + (2 * fragments * lean.dequantising_instructions(spec.weights) if spec.weights else 0)
            + _INSTRUCTIONS_PER_K_TILE * self.warps
        )
        work = bottleneck(3, fmas / _FMAS, (read_bytes + copied_bytes) / _SHARED_BYTES, instructions / _INSTRUCTIONS)
        stalls = 1.2 if self.warps * resident < _BUSY_WARPS else 1
        in_flight = self.stages - 1 if spec.alignment > 2 else 1  # single elements pass through registers
        load = _LOAD_CLOCKS / (in_flight * resident)
        return bottleneck(4, work * stalls + _BARRIER_CLOCKS / resident, copied_bytes / _COPIED_BYTES, load)

    def render(self, spec: GemmSpec, arch: Arch, name: str) -> NvrtcSources:
        if (needed := self.shared_bytes(spec)) > Gpu.typical(arch).shared_bytes:
            raise UnsupportedError(f"{name}: it needs {needed} bytes of shared memory, which no {arch} GPU has")
        readers = [lean.reader(node, swap=True) for node in spec.epilogue.inputs]
        return lean.render("sm80/gemm", self, spec, arch, name, shared_bytes=needed, readers=readers)
