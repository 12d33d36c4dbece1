"""What the lean sm90 GEMMs share. A producer warp loads tiles by TMA, and consumer warpgroups multiply them by WGMMA.

The dense, mixed and sparse kernels differ in their mainloops, and so in their stages and their cost models.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from itertools import product
from math import ceil, gcd
from typing import Any, ClassVar, NamedTuple

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import groups, lean
from cutlass_backend.kernels.config import Config, bottleneck
from cutlass_backend.spec import Arch, Broadcast, Call, Family, GemmSpec, Gpu, Input, Problem, SpecialType, WeightType
from cutlass_backend.spec.functions import FUNCTIONS
from cutlass_backend.spec.gemm import MAX_SHARED_BYTES, ElementType

SWIZZLE_BYTES = 128  # the widest that TMA has
IDLE_STAGES = 1.5  # stages that are being read or released, and so hide no load

_HALF_SM_SHARED_BYTES = 115_712  # the most at which two CTAs share an SM
_MAX_STAGES = 32
_MAX_LIVE_FLOATS = 208
_MAX_LIVE_FLOATS_BESIDE_BUSY_PRODUCER = 200  # one that finds groups or copies keeps more registers

_SEARCHED_TILES = tuple(product((64, 128, 256), range(16, 257, 16), (32, 64, 128, 256)))
_MIN_SEARCHED_STAGES, _MAX_SEARCHED_STAGES = 3, 12
_MEMORY_BOUND_M = 64

_MOST_TOKENS_FOR_ONE_WARP = 64  # to copy
_MOST_TOKENS_WITHOUT_TMA = 32  # in a grouped tile; most of so few would be other groups' rows, or past the edge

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

ATOM_TYPES = {"bf16": "BF16", "fp16": "F16", "tf32": "TF32", "int8": "S8", "fp8": "E4M3", "e5m2": "E5M2"}
_STANDARD_ATOM_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # the others are in a header that takes longer to parse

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
    unhidden_prologue: float  # when there is no room to start beside the previous kernel
    shared_sm: float  # when two CTAs of one launch share an SM
    epilogue: float
    epilogue_per_accumulator: float
    reduction_per_element: float
    next_split_wave: float  # split-K clusters are not persistent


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
def _epilogue_cost(spec: GemmSpec, has_tma_residual: bool) -> EpilogueCost:
    """A residual that is loaded by TMA costs half the cycles, fewer registers, and no transpose."""
    epilogue = spec.epilogue
    calls = sum(FUNCTIONS[node.function].cycles for node in set(epilogue.nodes()) if isinstance(node, Call))
    widths = [x.dtype.bytes for x in epilogue.inputs if x.broadcast is Broadcast.FULL]
    read, written = sum(widths), sum(output.bytes for output in lean.outputs(spec)) - 2
    cycles = max(calls - 1, 0) + _CYCLES_PER_BYTE * (read - has_tma_residual + written)
    transposes, weights = widths.count(2) - has_tma_residual, 1 + spec.gated
    registers = min(16 * read - 8 * has_tma_residual + 8 * written, _MAX_EPILOGUE_REGISTERS)
    return EpilogueCost(cycles / weights, _TRANSPOSE_CYCLES * transposes / weights, registers)


class OperandTile(NamedTuple):
    """One operand of the MMA, as in templates/lean/sm90/operand.cuh. In a gated GEMM, it is one of the weights."""

    dtype: ElementType
    k_major: bool
    extent: int  # along M or N
    depth: int
    multicast: int  # how many CTAs share it, each loading a slice

    @property
    def major(self) -> str:
        return "Major::K" if self.k_major else "Major::MN"

    @property
    def smem_rows(self) -> int:
        return self.extent if self.k_major else self.depth

    @property
    def box_height(self) -> int:
        return self.smem_rows // self.multicast


@dataclass(frozen=True)
class WgmmaConfig(Config):
    tile_k: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    pingpong: bool = False
    swap: bool = False
    element_bytes: int = field(default=2, kw_only=True)  # of the MMA's operands
    promotes: bool = field(default=False, kw_only=True)  # whether it adds FP8 partial sums to fp32 ones as it goes
    grouped: bool = field(default=False, kw_only=True)
    gathered: bool = field(default=False, kw_only=True)
    block_scaled: bool = field(default=False, kw_only=True)

    FAMILY = Family.LEAN
    ARCHS = (Arch.SM90,)
    JSON_KEY = "lean"
    NAME_FORMAT = ("{tile_m}x{tile_n}x{tile_k}_s{stages}", "c{cluster_m}x{cluster_n}", "k{split_k}", "pingpong", "swap")

    MAINLOOP: ClassVar[str]  # the header in templates/lean/sm90
    LATENCIES: ClassVar[Latencies]
    SEARCHED_STAGE_BYTES: ClassVar[range]  # smaller stages cost barriers, and larger ones leave the pipeline too short
    # (cluster_m, cluster_n, split_k). Multicast among more than two CTAs strands more SMs than it saves in traffic.
    SEARCHED_CLUSTERS: ClassVar[tuple[tuple[int, int, int], ...]] = (
        *((1, 1, 1), (2, 1, 1), (1, 2, 1)),
        *((1, 1, splits) for splits in (2, 3, 4, 8)),
    )

    def why_invalid(self) -> str | None:
        if self.tile_m not in (64, 128, 256):
            return "tile_m must be 64, 128 or 256"
        depths = tuple(depth for depth in (32, 64, 128, 256) if SWIZZLE_BYTES <= depth * self.element_bytes <= 512)
        if self.tile_k not in depths:
            return f"tile_k must be one of {depths}"
        if self.tile_n % 16 or self.tile_n > 256:
            return "tile_n must be a multiple of 16, up to 256"
        if not 2 <= self.stages <= _MAX_STAGES:
            return f"stages must be from 2 to {_MAX_STAGES}"
        if self.cluster_size > 8:
            return "a cluster holds at most 8 CTAs, splits of K included"
        if self.pingpong and self.split_k > 1:
            return "ping-pong needs several tiles for each CTA, and split-K has one"
        if self.grouped and self.split_k > 1:
            return "a grouped kernel does not split K"
        if self.gathered and self.multicasts_a:
            return "gathered rows cannot be multicast"
        if self.live_floats > (
            _MAX_LIVE_FLOATS_BESIDE_BUSY_PRODUCER if self.producer_registers > 24 else _MAX_LIVE_FLOATS
        ):
            return f"{self.live_floats} accumulators for each thread would spill"
        if self.shared_bytes > MAX_SHARED_BYTES:
            return f"it needs {self.shared_bytes} bytes of shared memory, and an SM has {MAX_SHARED_BYTES}"
        return None

    # Resources

    @cached_property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @cached_property
    def consumers(self) -> int:
        """How many warpgroups issue MMAs."""
        return 2 if self.pingpong or self.tile_m > 64 else 1

    @cached_property
    def accumulators(self) -> int:
        """How many each consumer thread has."""
        return self.tile_m * self.tile_n // (128 if self.pingpong else 128 * self.consumers)

    @cached_property
    def blocks(self) -> int:
        """How many blocks of 64 rows, a WGMMA's height, each consumer has."""
        return 2 * self.accumulators // self.tile_n

    @cached_property
    def live_floats(self) -> int:
        """The accumulators that a consumer thread holds through the mainloop. Promotion adds those of one block."""
        return self.accumulators + self.promotes * self.tile_n // 2

    @cached_property
    def multicasts_a(self) -> bool:
        return (self.cluster_m if self.swap else self.cluster_n) > 1

    @cached_property
    def copies_tokens(self) -> bool:
        """Whether the producer's threads load `a` by cp.async."""
        has_few_tokens = self.output_tile[0] <= _MOST_TOKENS_WITHOUT_TMA
        return self.gathered or (self.grouped and has_few_tokens and not self.multicasts_a)

    @cached_property
    def copies_much(self) -> bool:
        return (self.gathered or self.block_scaled) and self.output_tile[0] > _MOST_TOKENS_FOR_ONE_WARP

    @cached_property
    def threads(self) -> int:
        """The producer is one warp, or a whole warpgroup if it has much to copy or the consumers need its registers."""
        is_warpgroup = self.copies_much or (self.consumers == 2 and self.live_floats > 96)
        return 128 * self.consumers + (128 if is_warpgroup else 32)

    @cached_property
    def producer_registers(self) -> int:
        """What each thread of a producer warpgroup keeps."""
        return 24 if not (self.grouped or self.block_scaled) else 40 if self.live_floats > 160 else 56

    @property
    @abstractmethod
    def stage_bytes(self) -> int: ...

    @cached_property
    def store_buffers(self) -> int:
        """A warp with several epilogue subtiles to store gets a second buffer, if the stages leave room."""
        room = _HALF_SM_SHARED_BYTES if self.ctas_per_sm == 2 else MAX_SHARED_BYTES
        return 2 if self.accumulators > 32 and self._shared_bytes(2) <= room else 1

    @cached_property
    def shared_bytes(self) -> int:
        """A bound on the size of `Gemm::Shared`, which each kernel asserts."""
        return self._shared_bytes(self.store_buffers)

    def _shared_bytes(self, store_buffers: int) -> int:
        warps = 4 * self.consumers
        split_k_partials = ceil(warps / self.split_k) * (self.split_k - 1) * self.accumulators * 128
        staging = warps * store_buffers * 32 * min(64, self.tile_n)
        barriers = 1024
        return max(self.stages * self.stage_bytes, split_k_partials) + staging + barriers

    @cached_property
    def ctas_per_sm(self) -> int:
        """Room for a second CTA lets the next kernel start its prologue beside this one."""
        few_registers = self.live_floats <= (48 if self.consumers == 2 else 128) and not self.copies_much
        return 2 if few_registers and self._shared_bytes(1) <= _HALF_SM_SHARED_BYTES else 1

    def result_tile(self, spec: GemmSpec) -> tuple[int, int]:
        """Half of a gated tile comes from each weight."""
        along_m, along_n = self.output_tile
        return along_m, along_n // (1 + spec.gated)

    def operand_tiles(self, spec: GemmSpec) -> tuple[OperandTile, OperandTile]:
        """The tiles of `a` and `b`."""
        along_m, along_n = self.result_tile(spec)
        a_ctas, b_ctas = (self.cluster_m, self.cluster_n) if self.swap else (self.cluster_n, self.cluster_m)
        return (
            OperandTile(spec.a.dtype, spec.a_is_k_major, along_m, self.tile_k, a_ctas),
            OperandTile(spec.b.dtype, spec.b_is_k_major, along_n, self.tile_k, b_ctas),
        )

    def tma_residual(self, spec: GemmSpec) -> Input | None:
        """The epilogue input that TMA loads through the mainloop's pipeline. One subtile is fast enough without."""
        if spec.gated or spec.block_scaled or self.pingpong or self.split_k > 1 or self.accumulators <= 32:
            return None
        subtile_bytes = self.consumers * 64 * min(self.tile_n, 64) * 2
        return (
            next(filter(_is_16_bit_matrix, spec.epilogue.inputs), None) if subtile_bytes <= self.stage_bytes else None
        )

    # Support

    @classmethod
    def spec_fields(cls, spec: GemmSpec) -> dict[str, Any]:
        promotes = spec.operands is WeightType.FP8 and not spec.fast_accumulation
        forms = {"grouped": spec.has_offsets, "gathered": spec.gathered, "block_scaled": spec.block_scaled}
        return {"element_bytes": 1 if spec.operands else 4 if spec.tf32 else 2, "promotes": promotes, **forms}

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        lean.check_spec(spec, arch)
        if spec.grouped and spec.tf32:
            raise UnsupportedError("there are no grouped TF32 kernels")

    @classmethod
    def check_problem(cls, spec: GemmSpec, problem: Problem) -> None:
        lean.check_problem(spec, problem)

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        if spec.gated and not self.swap and self.tile_n % 32:
            return "unless a gated kernel swaps its operands, its tile_n is a multiple of 32"
        has_block_per_weight = self.blocks == 2 and spec.row_operands
        if spec.gated and self.swap and not has_block_per_weight and (self.blocks > 1 or self.cluster_n > 1):
            return (
                "a gated kernel that swaps its operands gives a warpgroup 64 rows, and does not multicast its weights"
            )
        if spec.out_dtype is SpecialType.INT32 and self.split_k > 1:
            return "splits of K are added in fp32, which would round an int32 result"
        for tile in self.operand_tiles(spec):
            if not tile.k_major and tile.extent % 64:
                return "an operand that is not contiguous along K needs a tile extent that is a multiple of 64"
            if tile.smem_rows % (8 * tile.multicast):
                return f"{tile.multicast} CTAs cannot share {tile.smem_rows} rows of a tile in multiples of 8"
        return None

    @property
    def is_batch_invariant(self) -> bool:
        return self.split_k == 1

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["WgmmaConfig"]:
        return (x for x in cls._all_configs(**cls.spec_fields(spec)) if not x._is_wasteful(spec, problem, gpu))

    @classmethod
    @cache
    def _all_configs(cls, **spec_fields: Any) -> tuple["WgmmaConfig", ...]:
        """Every config that could win on some shape."""
        configs: list[WgmmaConfig] = []
        for tile in _SEARCHED_TILES:
            with suppress(SpecError):
                simplest = cls(*tile, _MIN_SEARCHED_STAGES, **spec_fields)
                if simplest.stage_bytes in cls.SEARCHED_STAGE_BYTES:
                    configs += simplest._schedules()
        return tuple(configs)

    def _schedules(self) -> Iterator["WgmmaConfig"]:
        """Each way to run this tile, with the longest pipelines that fit in half of an SM and in a whole one."""
        for (m, n, splits), pingpong, swap in product(self.SEARCHED_CLUSTERS, (False, True), (False, True)):
            cluster: dict[str, Any] = {"cluster_m": m, "cluster_n": n, "split_k": splits}
            longest = {}
            with suppress(SpecError):
                for stages in range(self.stages, _MAX_SEARCHED_STAGES + 1):
                    config = replace(self, stages=stages, pingpong=pingpong, swap=swap, **cluster)
                    longest[config.ctas_per_sm] = config
            yield from longest.values()

    def _is_wasteful(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        """Whether it has a feature that this problem leaves idle, or too few registers for the epilogue."""
        if spec.grouped:
            return self._is_wasteful_for_groups(spec, problem)
        # The launcher cannot trim a multicast tile to M, and TMA is slow to pad it.
        if self.multicasts_a and problem.m < self.output_tile[0]:
            return True
        rows, cols, _, across, waves = self.grid(_joined_along_n(spec, problem), gpu)
        is_weight_on_left = self.swap and (spec.is_compressed or spec.gated)
        has_few_registers = self.consumers == 2 and self.threads < 384  # no producer warpgroup gives it more
        registers = (64 if self.ctas_per_sm == 2 else 136) if has_few_registers else _MAX_LIVE_FLOATS
        return (
            (self.pingpong and waves == 1)
            or self.accumulators + self._epilogue_cost(spec).registers > registers
            or (self.cluster_m > 1 and rows <= self.tile_m)
            or (self.cluster_n > 1 and cols <= self.tile_n)
            or (self.split_k - 1) * self.tile_k >= problem.k
            or (is_weight_on_left and spec.a_is_k_major and lean.is_too_wide(self.tile_n, across, cols))
            # Dense gated weights interleave by many small loads, which only a wait for memory hides.
            or (spec.gated and self.swap and not spec.weights and problem.m > _MEMORY_BOUND_M)
        )

    def _is_wasteful_for_groups(self, spec: GemmSpec, problem: Problem) -> bool:
        tokens, channels = self.result_tile(spec)
        rows, multicasts_b = groups.many_rows(problem), self.cluster_size > 1 and not self.multicasts_a
        return (
            (self.swap and spec.b_is_k_major and tokens - 16 >= rows)
            or (not self.swap and rows <= _MEMORY_BOUND_M)
            or (multicasts_b and tokens >= problem.m / problem.batches)
            or (self.multicasts_a and (channels >= problem.n or tokens < 128 or tokens > rows))
            or (self.interleaves(spec) and not spec.weights and rows > _MEMORY_BOUND_M)
        )

    def interleaves(self, spec: GemmSpec) -> bool:
        """Whether the rows of a gated tile alternate between its weights, eight at a time."""
        return spec.gated and self.swap and self.blocks == 1

    def similarity_penalty(self, spec: GemmSpec, chosen: "WgmmaConfig") -> float:
        same_split = self.split_k == chosen.split_k
        same_tile = same_split and self.output_tile == chosen.output_tile
        same_mmas = same_split and (self.tile_m, self.tile_n) == (chosen.tile_m, chosen.tile_n)
        one, other = ((x.cluster_m, x.cluster_n, x.ctas_per_sm, x.pingpong) for x in (self, chosen))
        unfitted_epilogue = 0.025 * (same_mmas and _epilogue_cost(spec, False).cycles_per_accumulator != 0)
        return 1 + (0.01 * same_split + 0.01 * same_tile + 0.02 * (one == other) + unfitted_epilogue)

    # Cost model

    @abstractmethod
    def k_tile_us(self, resident: int) -> float:
        """The time for one iteration of the mainloop, on an SM where `resident` CTAs are running."""

    @cached_property
    def _k_tile_us(self) -> dict[int, float]:
        return {resident: self.k_tile_us(resident) for resident in range(1, self.ctas_per_sm + 1)}

    @abstractmethod
    def memory_us(self, problem: Problem, grid: Grid, gpu: Gpu) -> tuple[float, ...]:
        """The times that L2 and DRAM need for the whole problem."""

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        if spec.grouped:
            return self._grouped_us(spec, problem, gpu)
        if spec.grouped_k:
            problem = problem._replace(k=ceil(problem.k / problem.batches) + self.tile_k // 2)
        problem = _joined_along_n(spec, problem)
        grid = self.grid(problem, gpu)
        gemm_us, cost = self._gemm_us(problem, grid, gpu), self._epilogue_cost(spec)
        tile_us = (cost.cycles_per_accumulator + self.swap * cost.transpose_cycles) * self.accumulators / _CYCLES_PER_US
        if not self.pingpong:
            return gemm_us + grid.waves * tile_us * self.consumers
        # All but the last epilogue run under the other warpgroup's MMAs, for as long as those last.
        return gemm_us + (tile_us + (grid.waves - 1) * max(tile_us - gemm_us / grid.waves, _EXPOSED_SHARE * tile_us))

    def _grouped_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        tokens, channels = self.result_tile(spec)
        along_n = self.cluster_size if self.multicasts_a else 1
        token_tiles = groups.token_tiles(problem, tokens * self.cluster_size // along_n)
        ctas = token_tiles * ceil(problem.n / (channels * along_n)) * self.cluster_size
        waves = ctas / gpu.sms + 0.5 if ctas > gpu.sms else 1
        resident, k_tiles = min(self.ctas_per_sm, ceil(waves)), ceil(problem.k / self.tile_k)

        extra = self._epilogue_cost(spec).cycles_per_accumulator / _CYCLES_PER_US
        epilogue = _GROUPED_EPILOGUE_US + self.accumulators * (
            _GROUPED_US_PER_ACCUMULATOR + extra * (1 if self.pingpong else self.consumers)
        )
        k_tile_us = bottleneck(4, _GROUPED_MATH_SHARE * self._k_tile_us[resident], self._producer_us(spec) / resident)
        sm_us = waves * k_tiles * k_tile_us + (waves - 1) * epilogue * (_EXPOSED_SHARE if self.pingpong else 1)

        row_bytes, weights = problem.k * self.element_bytes, spec.weights
        channel_bytes = weights.code_bytes(problem.k) + weights.scale_bytes(problem.k) if weights else row_bytes
        weight_bytes = groups.active_groups(problem) * problem.n * (1 + spec.gated) * channel_bytes
        dram_us = (weight_bytes + problem.m * (row_bytes + 2 * problem.n)) / gpu.peak_bytes_per_us
        run_bytes = channel_bytes / k_tiles  # that a stage reads of each channel
        dram_us *= _GROUPED_DRAM_SLOWDOWN + _DRAM_RUN_OVERHEAD_BYTES / run_bytes
        tile_bytes = channels * (1 + spec.gated) * channel_bytes * along_n / self.cluster_size
        tile_bytes += min(tokens, problem.m / token_tiles) * row_bytes / along_n
        load_us = waves * tile_bytes / _BYTES_PER_US_PER_SM
        return _GROUPED_LAUNCH_US + _GATHER_US * spec.gathered + bottleneck(5, sm_us, load_us, dram_us) + epilogue

    def _producer_us(self, spec: GemmSpec) -> float:
        """The time that a grouped kernel's producer takes to issue one stage's loads."""
        panels = self.tile_k * self.element_bytes / SWIZZLE_BYTES
        if spec.weights:
            boxes = (1 + spec.gated) * (1 + spec.b.extra_tensors * bool(spec.weights.group_size))
        else:
            boxes = int(panels) * (self.tile_m // 8 if self.interleaves(spec) else 1 + spec.gated)
        rows = self.copies_tokens * self.output_tile[0] * 8 / (self.threads - 128 * self.consumers)  # for each thread
        scales = self.gathered * self.block_scaled * self.output_tile[0]
        return _STAGE_US + _BOX_US * boxes + rows * (_ROW_US + _COPY_US * panels) + _GATHERED_SCALE_US * scales

    def grid(self, problem: Problem, gpu: Gpu) -> Grid:
        rows, cols = (problem.n, problem.m) if self.swap else (problem.m, problem.n)
        down, across = ceil(rows / (self.tile_m * self.cluster_m)), ceil(cols / (self.tile_n * self.cluster_n))
        # A cluster cannot span GPCs, so those larger than a pair strand about one SM in eleven.
        sms = gpu.sms if self.cluster_size <= 2 else gpu.sms * 10 // 11 - (self.cluster_size % 2)
        return Grid(rows, cols, down, across, ceil(down * across * problem.batches / max(1, sms // self.cluster_size)))

    def _gemm_us(self, problem: Problem, grid: Grid, gpu: Gpu) -> float:
        """The time with no more of an epilogue than a bias."""
        costs, waves, ctas_per_sm = self.LATENCIES, grid.waves, self.ctas_per_sm
        epilogue = costs.epilogue + costs.epilogue_per_accumulator * self.accumulators
        if self.split_k > 1:
            resident = min(ctas_per_sm, waves)
            epilogue += costs.reduction_per_element * self.tile_m * self.tile_n
            between_tiles = (epilogue + costs.next_split_wave) * (ceil(waves / resident) - 1)
        else:
            resident, between_tiles = 1, 0 if self.pingpong else epilogue * (waves - 1)
        k_tiles = waves * ceil(problem.k / (self.tile_k * self.split_k))

        busy = bottleneck(4, k_tiles * self._k_tile_us[resident] + between_tiles, *self.memory_us(problem, grid, gpu))
        launch = costs.launch + costs.cluster_launch * (self.cluster_size > 1)
        return (
            launch + costs.unhidden_prologue * (ctas_per_sm == 1) + costs.shared_sm * (resident > 1) + busy + epilogue
        )

    def _epilogue_cost(self, spec: GemmSpec) -> EpilogueCost:
        cost = _epilogue_cost(spec, False)
        return _epilogue_cost(spec, True) if cost.registers and self.tma_residual(spec) else cost

    # Rendering

    @abstractmethod
    def mainloop_type(self, spec: GemmSpec, lhs: OperandTile, rhs: OperandTile) -> str:
        """The C++ type of the mainloop, in terms of `Tile`, `Cluster`, `Mma` and a quantised weight's `Format`."""

    @abstractmethod
    def weight_boxes(self, spec: GemmSpec, b: OperandTile) -> dict[str, tuple[int, int]]:
        """The width and height of the TMA box for `b`, and of one for any scale operands."""

    def mma_atom(self, lhs: OperandTile, rhs: OperandTile) -> str:
        """The name of the WGMMA atom in `cute::SM90::GMMA`."""
        return f"MMA_64x{self.tile_n}x{32 // self.element_bytes}_{self.atom_types(lhs, rhs)}"

    def atom_types(self, lhs: OperandTile, rhs: OperandTile) -> str:
        """The end of the name of an atom that reads both operands from shared memory."""
        types = ATOM_TYPES[lhs.dtype] + ATOM_TYPES[rhs.dtype]
        if lhs.dtype is WeightType.INT8:
            return f"S32{types}_SS_TN"
        return f"F32{types}_SS<{lhs.major}, {rhs.major}>" if self.element_bytes == 2 else f"F32{types}_SS_TN<>"

    def render(self, spec: GemmSpec, arch: Arch, name: str) -> NvrtcSources:
        a, b = self.operand_tiles(spec)
        lhs, rhs = (b, a) if self.swap else (a, b)

        def subtile_box(element_bytes: int) -> tuple[int, int]:  # as in SubtileBuffer
            cols = gcd(rhs.extent, 64) * 2 // element_bytes
            return (8 if self.interleaves(spec) else 16, cols) if self.swap else (cols, 16)

        def reader(node: Input) -> str:
            if node == residual:
                return "TmaResidual"
            return "Vectorized" if _is_16_bit_matrix(node) else lean.reader(node, self.swap)

        boxes = {"a": (SWIZZLE_BYTES // self.element_bytes, a.box_height), **self.weight_boxes(spec, b)}
        if residual := self.tma_residual(spec):
            boxes["residual"] = subtile_box(2)
        return lean.render(
            "sm90/gemm",
            self,
            spec,
            arch,
            name,
            mainloop=self.mainloop_type(spec, lhs, rhs),
            atom=self.mma_atom(lhs, rhs),
            extended_atom=self.tile_n not in _STANDARD_ATOM_WIDTHS,
            boxes=boxes,
            out_boxes=[subtile_box(output.bytes) for output in lean.outputs(spec)],
            shared_bytes=self.shared_bytes,
            readers=[reader(node) for node in spec.epilogue.inputs],
            residual=residual.index if residual else -1,
            copies_tokens=self.copies_tokens,
        )


def _joined_along_n(spec: GemmSpec, problem: Problem) -> Problem:
    """A gated GEMM has the tiles of one whose two weights are joined along N."""
    return problem._replace(n=2 * problem.n) if spec.gated else problem


def _is_16_bit_matrix(node: Input) -> bool:
    return node.broadcast is Broadcast.FULL and node.dtype.bytes == 2
