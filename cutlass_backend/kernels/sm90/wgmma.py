"""What the lean sm90 GEMMs share. A producer warp loads tiles by TMA, and consumer warpgroups multiply them by WGMMA.

The dense, mixed and sparse kernels differ in their mainloops, and so in their stages and their cost models.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from math import ceil, gcd
from typing import Any, ClassVar, NamedTuple

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import groups, lean
from cutlass_backend.kernels.config import Config
from cutlass_backend.kernels.sm90 import cost
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Input, Problem, SpecialType, WeightType
from cutlass_backend.spec.gemm import MAX_SHARED_BYTES, ElementType

SWIZZLE_BYTES = 128  # the widest that TMA has
THREE_BLOCKS = 192  # a tile_m of three 64-row WGMMAs, which two cooperating warpgroups cannot divide

_HALF_SM_SHARED_BYTES = 115_712  # the most at which two CTAs share an SM
_MAX_STAGES = 32
_MAX_LIVE_FLOATS = 208
_MAX_LIVE_FLOATS_BESIDE_BUSY_PRODUCER = 200  # one that finds groups or copies keeps more registers
_MAX_STREAM_K_LIVE_FLOATS = 192

_MIN_SEARCHED_STAGES, _MAX_SEARCHED_STAGES = 3, 12
_MEMORY_BOUND_M = 64
_NARROWEST_WITH_THREE_BLOCKS = 96
_STREAM_K_M, _MOST_STREAM_K_WAVES, _LEAST_STREAM_K_TILE = range(65, 1025), 3, 128 * 64  # it won nowhere else

_MOST_TOKENS_FOR_ONE_WARP = 64  # to copy
_MOST_TOKENS_WITHOUT_TMA = 32  # in a grouped tile; most of so few would be other groups' rows, or past the edge

ATOM_TYPES = {"bf16": "BF16", "fp16": "F16", "tf32": "TF32", "int8": "S8", "fp8": "E4M3", "e5m2": "E5M2"}
_STANDARD_ATOM_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # the others are in a header that takes longer to parse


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
    stream_k: bool = False
    element_bytes: int = field(default=2, kw_only=True)  # of the MMA's operands
    promotes: bool = field(default=False, kw_only=True)  # whether it adds FP8 partial sums to fp32 ones as it goes
    grouped: bool = field(default=False, kw_only=True)
    gathered: bool = field(default=False, kw_only=True)
    block_scaled: bool = field(default=False, kw_only=True)

    FAMILY = Family.LEAN
    ARCHS = (Arch.SM90,)
    JSON_KEY = "lean"
    NAME_FORMAT: ClassVar[tuple[str, ...]] = (
        *("{tile_m}x{tile_n}x{tile_k}_s{stages}", "c{cluster_m}x{cluster_n}"),
        *("k{split_k}", "stream_k", "pingpong", "swap"),
    )

    MAINLOOP: ClassVar[str]  # the header in templates/lean/sm90
    TILE_HEIGHTS: ClassVar[tuple[int, ...]] = (64, 128, 256)
    LATENCIES: ClassVar[cost.Latencies]
    SEARCHED_STAGE_BYTES: ClassVar[range]  # smaller stages cost barriers, and larger ones leave the pipeline too short
    # (cluster_m, cluster_n, split_k). Multicast among more than two CTAs strands more SMs than it saves in traffic.
    SEARCHED_CLUSTERS: ClassVar[tuple[tuple[int, int, int], ...]] = (
        *((1, 1, 1), (2, 1, 1), (1, 2, 1)),
        *((1, 1, splits) for splits in (2, 3, 4, 8)),
    )

    def why_invalid(self) -> str | None:
        if self.tile_m not in self.TILE_HEIGHTS:
            return f"tile_m must be one of {self.TILE_HEIGHTS}"
        depths = tuple(depth for depth in (32, 64, 128, 256) if SWIZZLE_BYTES <= depth * self.element_bytes <= 512)
        if self.tile_k not in depths:
            return f"tile_k must be one of {depths}"
        if self.tile_n % (8 if self.tile_n > 64 else 16) or self.tile_n > 256:
            return "tile_n must be a multiple of 16, or above 64 a multiple of 8, up to 256"
        if not 2 <= self.stages <= _MAX_STAGES:
            return f"stages must be from 2 to {_MAX_STAGES}"
        if self.cluster_size > 8:
            return "a cluster holds at most 8 CTAs, splits of K included"
        if self.pingpong and self.split_k > 1:
            return "ping-pong needs several tiles for each CTA, and split-K has one"
        if self.stream_k and self.split_k > 1:
            return "stream-K and split-K are two schedulers, and a kernel has one"
        if self.grouped and self.divides_k:
            return "a grouped kernel does not split K"
        if self.gathered and self.multicasts_a:
            return "gathered rows cannot be multicast"
        most = _MAX_LIVE_FLOATS_BESIDE_BUSY_PRODUCER if self.producer_registers > 24 else _MAX_LIVE_FLOATS
        if self.live_floats > (_MAX_STREAM_K_LIVE_FLOATS if self.stream_k else most):
            return f"{self.live_floats} accumulators for each thread would spill"
        if self.shared_bytes > MAX_SHARED_BYTES:
            return f"it needs {self.shared_bytes} bytes of shared memory, and an SM has {MAX_SHARED_BYTES}"
        return None

    # Resources

    @cached_property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def divides_k(self) -> bool:
        return self.stream_k or self.split_k > 1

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

    @property
    def panels(self) -> int:
        """How many swizzled panels make up a stage's depth."""
        return self.tile_k * self.element_bytes // SWIZZLE_BYTES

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
        return 2 if self.accumulators > 32 and self._shared_bytes(2, self.has_own_partials) <= self._room else 1

    @cached_property
    def has_own_partials(self) -> bool:
        """Whether the stages leave room for split-K's partial sums, which otherwise overwrite them."""
        return self.split_k > 1 and self._shared_bytes(1, True) <= self._room

    @property
    def _room(self) -> int:
        return _HALF_SM_SHARED_BYTES if self.ctas_per_sm == 2 else MAX_SHARED_BYTES

    @cached_property
    def shared_bytes(self) -> int:
        """A bound on the size of `Gemm::Shared`, which each kernel asserts."""
        return self._shared_bytes(self.store_buffers, self.has_own_partials)

    def _shared_bytes(self, store_buffers: int, has_own_partials: bool = False) -> int:
        warps = 4 * self.consumers
        stages = self.stages * self.stage_bytes
        partials = ceil(warps / self.split_k) * (self.split_k - 1) * self.accumulators * 128
        partials += -partials % 1024  # the staging buffers are aligned
        staging = warps * store_buffers * 32 * min(64, self.tile_n)
        barriers = 1024
        return (stages + partials if has_own_partials else max(stages, partials)) + staging + barriers

    @cached_property
    def ctas_per_sm(self) -> int:
        """Room for a second CTA lets the next kernel set itself up beside this one."""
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
        if spec.gated or spec.block_scaled or self.pingpong or self.divides_k or self.accumulators <= 32:
            return None
        subtile_bytes = self.consumers * 64 * min(self.tile_n, 64) * 2
        matrices = (x for x in spec.epilogue.inputs if _is_16_bit_matrix(x) and not x.broadcast.is_partial)
        return next(matrices, None) if subtile_bytes <= self.stage_bytes else None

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
        if spec.out_dtype is SpecialType.INT32 and self.divides_k:
            return "splits of K are added in fp32, which would round an int32 result"
        if self.stream_k and (spec.batched or spec.parts):
            return "a stream-K kernel is not batched, or in parts"
        if self.tile_n % 16 and (spec.operands is WeightType.INT8 or spec.block_scaled):
            return "with int8 operands or block scales, tile_n is a multiple of 16"
        for tile in self.operand_tiles(spec):
            if not tile.k_major and tile.extent % 64:
                return "an operand that is not contiguous along K needs a tile extent that is a multiple of 64"
            if tile.smem_rows % (8 * tile.multicast):
                return f"{tile.multicast} CTAs cannot share {tile.smem_rows} rows of a tile in multiples of 8"
        return None

    @property
    def is_batch_invariant(self) -> bool:
        return not self.divides_k

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["WgmmaConfig"]:
        fields = cls.spec_fields(spec)
        configs = [x for width in range(16, 257, 16) for x in cls._configs_of_width(width, **fields)]
        # The widths in between are searched only where they divide M among a few tiles.
        shares = {8 * ceil(problem.m / (8 * tiles)) for tiles in range(1, 13) if not spec.grouped}
        widths = sorted(width for width in shares if width % 16 and 64 < width < 256)
        configs += (x for width in widths for x in cls._configs_of_width(width, **fields) if x.swap)
        return (x for x in configs if not x._is_wasteful(spec, problem, gpu))

    @classmethod
    @cache
    def _configs_of_width(cls, tile_n: int, **spec_fields: Any) -> tuple["WgmmaConfig", ...]:
        """Every config that could win on some shape."""
        configs: list[WgmmaConfig] = []
        for tile in product(cls.TILE_HEIGHTS, [tile_n], (32, 64, 128, 256)):
            with suppress(SpecError):
                simplest = cls(*tile, _MIN_SEARCHED_STAGES, pingpong=tile[0] == THREE_BLOCKS, **spec_fields)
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
                    longest[config.ctas_per_sm, config.has_own_partials] = config
            yield from longest.values()
            if splits == 1 and longest and not self.grouped and self.tile_m * self.tile_n >= _LEAST_STREAM_K_TILE:
                with suppress(SpecError):
                    yield replace(max(longest.values(), key=lambda x: x.stages), stream_k=True)

    def _is_wasteful(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        """Whether it has a feature that this problem leaves idle, or too few registers for the epilogue."""
        if spec.grouped:
            return self._is_wasteful_for_groups(spec, problem)
        if self.stream_k and problem.m not in _STREAM_K_M:
            return True
        # The launcher cannot trim a multicast tile to M, and TMA is slow to pad it.
        if self.multicasts_a and problem.m < self.output_tile[0]:
            return True
        rows, cols, _, across, waves = cost.grid_of(self, cost.joined_along_n(spec, problem), gpu)
        is_weight_on_left = self.swap and (spec.is_compressed or spec.gated)
        has_few_registers = self.consumers == 2 and self.threads < 384  # no producer warpgroup gives it more
        registers = (64 if self.ctas_per_sm == 2 else 136) if has_few_registers else _MAX_LIVE_FLOATS
        return (
            (self.pingpong and waves == 1)
            or (self.tile_m == THREE_BLOCKS and self.tile_n < _NARROWEST_WITH_THREE_BLOCKS)
            or (self.stream_k and waves > _MOST_STREAM_K_WAVES)
            or self.accumulators + cost.epilogue_cost(self, spec).registers > registers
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
        unfitted_epilogue = 0.025 * (same_mmas and cost.counted_epilogue(spec, False).cycles_per_accumulator != 0)
        stream_k = 0.04 * (self.stream_k and chosen.stream_k)
        return 1 + (0.01 * same_split + 0.01 * same_tile + 0.02 * (one == other) + stream_k + unfitted_epilogue)

    # Cost model

    @abstractmethod
    def k_tile_us(self, resident: int) -> float:
        """The time for one iteration of the mainloop, on an SM where `resident` CTAs are running."""

    @cached_property
    def k_tile_times(self) -> dict[int, float]:
        return {resident: self.k_tile_us(resident) for resident in range(1, self.ctas_per_sm + 1)}

    @abstractmethod
    def memory_us(self, problem: Problem, grid: cost.Grid, gpu: Gpu) -> tuple[float, ...]:
        """The times that L2 and DRAM need for the whole problem."""

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        return lean.separate_norm_us(spec, problem, gpu) + cost.estimate_us(self, spec, problem, gpu)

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


def _is_16_bit_matrix(node: Input) -> bool:
    return all(node.broadcast.varies) and node.dtype.bytes == 2
