"""CUTLASS 3.x's warp-specialised TMA kernels, from its `CollectiveBuilder`, with a visitor tree for an epilogue.

The cost model's constants are round figures for an H100, not fits.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from math import ceil
from typing import NamedTuple

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit.build import NvccSources
from cutlass_backend.kernels import stock
from cutlass_backend.kernels.config import Config, bottleneck
from cutlass_backend.spec import Arch, Broadcast, Call, DType, Family, GemmSpec, Gpu, Problem, WeightType
from cutlass_backend.spec.formats import ATOM_DEPTH
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, MAX_SHARED_BYTES

# `cutlass_library` grades shapes by how exotic they are. These levels allow powers of two, and pairs of CTAs.
_WGMMA_LEVEL = _CLUSTER_LEVEL = 2
_EXTENTS = range(16, 257)
_PROMOTION_DEPTH = 128  # FP8 partial sums move to fp32 this often, and never within a stage

_SUBTILE_COLUMNS = 32
_STORE_STAGES, _LOAD_STAGES = 2, 4
_BARRIER_AND_PADDING_BYTES = 4096

# Of a consumer's 232 registers, what is left beside addresses and the scheduler's state.
_MAINLOOP_REGISTERS, _EPILOGUE_REGISTERS = 160, 176
_INPUT_REGISTERS = {Broadcast.SCALAR: 1, Broadcast.ROW: 8, Broadcast.COLUMN: 8, Broadcast.FULL: 16}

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
_K_TILE = 0.08
_WORKSPACE_CLEARING = 2.0
_FIXUP, _FIXUP_PER_ACCUMULATOR = 0.7, 0.03  # for stream-K to pass a partial tile from one CTA to the next
_EPILOGUE, _EPILOGUE_PER_ACCUMULATOR, _ACTIVATION_PER_ACCUMULATOR = 0.3, 0.012, 0.02

_CHEAP_FUNCTIONS = ("add", "mul", "relu", "to_bf16", "to_fp16")
_MIN_STREAM_K_TILES = 8  # the fewest iterations along K that CUTLASS gives to one CTA


class Schedule(NamedTuple):
    tiles: int  # padded to whole clusters
    k_tiles: int  # of one tile
    ctas: int
    uses_stream_k: bool


@dataclass(frozen=True)
class StockSm90Config(Config):
    """Two warpgroups share each tile, or with `pingpong` take turns. The stages fill what shared memory is left.

    With `stream_k`, CUTLASS divides the tiles of an uneven wave along K, and adds the pieces in a fixed order.
    """

    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    pingpong: bool = False
    stream_k: bool = False
    swap: bool = False

    FAMILY = Family.STOCK
    ARCHS = (Arch.SM90,)
    JSON_KEY = "stock_sm90"
    NAME_FORMAT = ("stock_{tile_m}x{tile_n}x{tile_k}", "c{cluster_m}x{cluster_n}", "pingpong", "stream_k", "swap")

    def why_invalid(self) -> str | None:
        if self.tile_m % self.mma_rows:
            return "tile_m must be a multiple of 64 with pingpong, and of 128 without"
        if self.stream_k and (self.pingpong or self.cluster_size > 1):
            return "stream_k cannot be combined with pingpong or a cluster"
        return None

    # Resources

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def warpgroups_per_tile(self) -> int:
        return 1 if self.pingpong else 2

    @property
    def mma_rows(self) -> int:
        """The rows that one WGMMA from each of a tile's warpgroups covers."""
        return 64 * self.warpgroups_per_tile

    @property
    def accumulators(self) -> int:
        """How many each consumer thread has."""
        return self.tile_m * self.tile_n // (128 * self.warpgroups_per_tile)

    def stages(self, spec: GemmSpec) -> int:
        """A lower bound. The builder has the exact sizes."""
        subtile = self.mma_rows * min(self.tile_n, _SUBTILE_COLUMNS)
        subtiles = self.tile_m * self.tile_n // subtile
        taken = _BARRIER_AND_PADDING_BYTES + subtile * spec.dtype.bytes * min(subtiles, _STORE_STAGES)
        for node in stock.scaled_epilogue(spec).inputs:
            is_full = node.broadcast is Broadcast.FULL
            taken += node.dtype.bytes * (subtile * min(subtiles, _LOAD_STAGES) if is_full else self.tile_n)
        (rows, cols), (a, b) = self.output_tile, _bytes_along_k(spec, self.tile_k)
        return int((MAX_SHARED_BYTES - taken) // (rows * a + cols * b))

    def _spills(self, spec: GemmSpec) -> bool:
        mainloop = self.accumulators * (2 if _promotes(spec) else 1)
        if spec.weights:  # a whole stage of converted weights: 4 registers for each WGMMA, which is 16 deep
            mainloop += self.tile_m // self.mma_rows * self.tile_k // 4
        epilogue = self.accumulators + sum(_INPUT_REGISTERS[x.broadcast] for x in stock.scaled_epilogue(spec).inputs)
        return mainloop > _MAINLOOP_REGISTERS or epilogue > _EPILOGUE_REGISTERS

    # Support

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        stock.check_features(spec)
        if spec.dtype not in (DType.BF16, DType.FP16):
            raise UnsupportedError(f"the output is {spec.dtype}; stock kernels for sm90 write bf16 or fp16")
        if spec.semi_structured:
            raise UnsupportedError("the metadata of torch's sparse tensors is laid out for sm80, not sm90")
        if spec.alignment < ALIGNMENT_BYTES:
            raise UnsupportedError(f"TMA needs each row or column of a and b to start on {ALIGNMENT_BYTES} bytes")
        if spec.operands not in (None, WeightType.FP8):
            raise UnsupportedError(f"stock kernels for sm90 take fp8 operands, but not {spec.operands} ones")
        if (spec.operands or spec.is_compressed) and not (spec.a_is_k_major and spec.b_is_k_major):
            raise UnsupportedError("with an 8-bit or sparse weight, both operands must be contiguous along K")
        if spec.b.dtype is WeightType.INT4:
            raise UnsupportedError("stock kernels take int8 or fp8 weights, but not int4")
        stock.check_scales(spec)

    @classmethod
    def check_problem(cls, spec: GemmSpec, problem: Problem) -> None:
        """M is not checked: when `a` is contiguous along it, only the launch knows whether its columns are padded."""
        extents = {"N": (problem.n, spec.dtype.bytes)}
        if spec.a_is_k_major or spec.b_is_k_major:
            extents["K"] = problem.k, _b_element_bytes(spec)
        for name, (extent, element_bytes) in extents.items():
            if extent % (unit := ALIGNMENT_BYTES // element_bytes):
                raise UnsupportedError(f"{name} is {extent}, and stock kernels for sm90 need a multiple of {unit}")

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        tiles = _tiles(bool(spec.operands))
        if (self.tile_m, self.tile_n, self.tile_k) not in tiles:
            extents = ", ".join(str(sorted(set(axis))) for axis in zip(*tiles, strict=True))
            return f"its tile is not one of CUTLASS's, whose extents are {extents}"
        if (self.cluster_m, self.cluster_n) not in _clusters():
            return "a cluster has at most two CTAs"
        if spec.is_compressed and not self.swap:
            return "a quantised or sparse weight must be the MMA's left operand, so it needs swap"
        if spec.sparse and self.tile_k < ATOM_DEPTH:
            return f"the metadata is laid out for a tile_k of {ATOM_DEPTH} or more"
        if _promotes(spec) and self.tile_k > _PROMOTION_DEPTH:
            return f"without fast_accumulation, tile_k must be {_PROMOTION_DEPTH}"
        if self._spills(spec):
            return "it would spill registers"
        if self.stages(spec) < 2:
            return "shared memory would not hold two stages"
        return None

    def can_run(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        return not self.why_unsupported(spec)

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["StockSm90Config"]:
        return (config for config in cls._supported_configs(spec) if not config._is_wasteful(problem, gpu))

    @classmethod
    @lru_cache(maxsize=64)
    def _supported_configs(cls, spec: GemmSpec) -> tuple["StockSm90Config", ...]:
        configs = []
        for tile, cluster, flags in product(_tiles(bool(spec.operands)), _clusters(), product((False, True), repeat=3)):
            with suppress(SpecError):
                configs.append(cls(*tile, *cluster, *flags))
        return tuple(config for config in configs if not config.why_unsupported(spec))

    def _is_wasteful(self, problem: Problem, gpu: Gpu) -> bool:
        """Whether it has a feature that this problem leaves idle."""
        (rows, cols), along_m = self.output_tile, self.cluster_n if self.swap else self.cluster_m
        along_n = self.cluster_size // along_m
        return (
            (along_m > 1 and problem.m <= rows)
            or (along_n > 1 and problem.n <= cols)
            # TMA is slow to pad a tile that is mostly past M. A swapped one can be as narrow as M, unless multicast.
            or (problem.m < rows and (along_n > 1 or not self.swap))
            or (self.stream_k and not self._schedule(problem, gpu).uses_stream_k)
        )

    def similarity_penalty(self, spec: GemmSpec, chosen: "StockSm90Config") -> float:
        if (self.pingpong, self.stream_k) != (chosen.pingpong, chosen.stream_k):
            return 1
        return 1.3 if sorted(self.output_tile) == sorted(chosen.output_tile) else 1.05

    # Cost model

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        tiles, k_tiles, ctas, uses_stream_k = self._schedule(problem, gpu)
        waves = ceil(tiles / ctas)
        tiles_per_cta = tiles / ctas if uses_stream_k else waves
        activations = sum(isinstance(x, Call) and x.function not in _CHEAP_FUNCTIONS for x in spec.epilogue.nodes())
        per_accumulator = _EPILOGUE_PER_ACCUMULATOR + activations * _ACTIVATION_PER_ACCUMULATOR
        mainloop, epilogue = k_tiles * self._k_tile_us(spec), _EPILOGUE + self.accumulators * per_accumulator
        # With pingpong, one warpgroup's epilogue hides behind the other's mainloop.
        exposed = max(0, epilogue - mainloop) if self.pingpong else epilogue
        busy = tiles_per_cta * mainloop + (waves - 1) * exposed

        a, b = _bytes_along_k(spec, problem.k)
        memory = (problem.m * a + problem.n * b) / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY)
        total = _LAUNCH + _CLUSTER_LAUNCH * (self.cluster_size > 1) + bottleneck(4, busy, memory) + epilogue
        if uses_stream_k:
            fixup = _FIXUP + _FIXUP_PER_ACCUMULATOR * self.accumulators
            total += _WORKSPACE_CLEARING + ceil(1 / tiles_per_cta) * fixup
        return total

    def _schedule(self, problem: Problem, gpu: Gpu) -> Schedule:
        rows, cols = (problem.n, problem.m) if self.swap else (problem.m, problem.n)
        clusters = ceil(rows / (self.tile_m * self.cluster_m)) * ceil(cols / (self.tile_n * self.cluster_n))
        tiles, k_tiles = clusters * self.cluster_size, ceil(problem.k / self.tile_k)
        # CUTLASS uses stream-K only when the last wave is less than half full.
        uses_stream_k = self.stream_k and 0 < 2 * (tiles % gpu.sms) < gpu.sms and k_tiles > _MIN_STREAM_K_TILES
        units = tiles * k_tiles // _MIN_STREAM_K_TILES if uses_stream_k else tiles
        return Schedule(tiles, k_tiles, min(gpu.sms, units), uses_stream_k)

    def _k_tile_us(self, spec: GemmSpec) -> float:
        """The time for one iteration of the mainloop, on one SM."""
        a, b = _bytes_along_k(spec, self.tile_k)
        left, right = (self.tile_m * (b if self.swap else a), self.tile_n * (a if self.swap else b))
        read = left + right * self.tile_m / 64  # each WGMMA reads the whole right operand
        speedup = (2 if spec.sparse else 1) * (2 if spec.operands else 1)
        conversions = self.tile_m * self.tile_k if spec.weights else 0
        return bottleneck(
            3,
            self.tile_m * self.tile_n * self.tile_k / (_FMAS_PER_SM * speedup),
            (left + right + read) / _SHARED_BYTES_PER_SM,
            (left / self.cluster_n + right / self.cluster_m) / _L2_BYTES_PER_SM,
            conversions / (_CONVERSIONS_PER_WARPGROUP * self.warpgroups_per_tile),
            _LOAD / (self.stages(spec) - 1.5),  # the stages being read or released hide no load
            _K_TILE,
        )

    def render(self, spec: GemmSpec, arch: Arch, name: str) -> NvccSources:
        mainloop = "TmaWarpSpecialized" + ("Pingpong" if self.pingpong else "Cooperative")
        epilogue = "TmaWarpSpecialized" if self.pingpong else "TmaWarpSpecializedCooperative"
        policies = {
            "op_class": stock.cpp_name("OpcodeClass", "SparseTensorOp" if spec.sparse else "TensorOp"),
            "mainloop_schedule": stock.cpp_name(
                "KernelScheduleType", mainloop + "FP8FastAccum" * spec.fast_accumulation
            ),
            "epilogue_schedule": stock.cpp_name("EpilogueScheduleType", epilogue),
            "scheduler": stock.cpp_name("TileSchedulerType", "StreamK" if self.stream_k else "Persistent"),
        }
        return stock.render(self, spec, arch, name, **policies)


def _promotes(spec: GemmSpec) -> bool:
    return bool(spec.operands) and not spec.fast_accumulation


def _b_element_bytes(spec: GemmSpec) -> int:
    return 1 if spec.weights else spec.operand_bytes


def _bytes_along_k(spec: GemmSpec, depth: int) -> tuple[float, float]:
    """The sizes of a row of `a` and a column of `b`, which has a bit of metadata for each value if it is sparse."""
    b = _b_element_bytes(spec) / 2 + 1 / 8 if spec.sparse else _b_element_bytes(spec)
    return depth * spec.operand_bytes, depth * b


@cache
def _tiles(is_fp8: bool) -> tuple[tuple[int, int, int], ...]:
    shapes = stock.cutlass_library("sm90_shapes")
    wgmmas = shapes.SM90_WGMMA_SHAPES_FP8_DENSE if is_fp8 else shapes.SM90_WGMMA_SHAPES_FP16_BF16_DENSE
    tiles = {
        (m * down, n * across, k * deep)
        for (m, n, k), level in wgmmas.items()
        for down, across, deep in shapes.SM90_MMA_MULTIPLIERS
        if level <= _WGMMA_LEVEL
    }
    return tuple(sorted(tile for tile in tiles if all(extent in _EXTENTS for extent in tile)))


@cache
def _clusters() -> tuple[tuple[int, int], ...]:
    levels = stock.cutlass_library("sm90_shapes").SM90_CLUSTER_SIZES
    return tuple(sorted((m, n) for (m, n, _), level in levels.items() if level <= _CLUSTER_LEVEL))
