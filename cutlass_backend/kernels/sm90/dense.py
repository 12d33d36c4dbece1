"""The lean sm90 GEMM for dense operands: bf16, fp16, TF32, or W8A8 in FP8 or int8.

The cost model's constants are fitted to H200 timings; see docs/tuning.md.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.config import bottleneck
from cutlass_backend.kernels.sm90.cost import IDLE_STAGES, Grid, Latencies
from cutlass_backend.kernels.sm90.wgmma import SWIZZLE_BYTES, THREE_BLOCKS, OperandTile, WgmmaConfig
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem, SpecialType, WeightType
from cutlass_backend.spec.formats import SCALE_BLOCK

_STAGE_ALIGNMENT = 1024
_MAX_SEGMENTS = 4  # of a tile's channels, each with a block scale of its own

# Rates, per microsecond.
_FMAS_PER_SM = 3.40e6  # of 16-bit elements; in bytes of K, every type runs at one rate
_SHARED_BYTES_PER_SM = 2.37e5
_L2_BYTES = 1.74e7
_L2_FILL_BYTES = 6.66e6  # L2 has two halves, and data that several SMs read is brought into both
_DRAM_EFFICIENCY = 0.904

# Latencies, in microseconds.
_LOAD = 0.613
_K_TILE = 0.0833
_MULTICAST_K_TILE = 0.0102
_PROMOTION_PER_BLOCK, _PROMOTION_PER_ACCUMULATOR = 0.05, 7e-4
_PROMOTION_SLOWDOWN = 1.07  # even when two warpgroups cover each other's stalls
_SWAPPED_SCALES_SLOWDOWN = 1.27  # on an H200, since a thread then has a block scale for each of its columns


@dataclass(frozen=True)
class LeanConfig(WgmmaConfig):
    """The tile, pipeline and cluster of a dense sm90 GEMM. With `swap`, `tile_m` and `cluster_m` run along N."""

    MAINLOOP = "dense.cuh"
    TILE_HEIGHTS = (64, 128, THREE_BLOCKS, 256)
    SEARCHED_STAGE_BYTES = range(16 * 1024, 56 * 1024 + 1)
    LATENCIES = Latencies(
        launch=1.17,
        cluster_launch=0.151,
        unhidden_setup=0.359,
        shared_sm=0.459,
        epilogue=0.897,
        epilogue_per_accumulator=1.58e-3,
        epilogue_per_subtile=0.016,
        reduction_per_element=9.50e-5,
        next_split_wave=4.88,
        stream_k=1.08,
        stream_k_slowdown=0.0799,
        stream_k_per_element=1.09e-4,
    )

    def why_invalid(self) -> str | None:
        is_plain = self.element_bytes == 2 and not (self.grouped or self.stream_k)
        if self.tile_m == THREE_BLOCKS and not (self.pingpong and is_plain):
            return f"a tile_m of {THREE_BLOCKS} needs ping-pong and 16-bit operands, with no groups or stream-K"
        return super().why_invalid()

    @cached_property
    def overlaps_promotion(self) -> bool:
        """Whether a second set of partial sums grows while the first is promoted. Narrower tiles are memory-bound."""
        promotes_once_per_stage = (self.tile_m, self.tile_k, self.pingpong) == (128, 128, False)
        has_registers = not (self.block_scaled and self.swap)
        return self.promotes and promotes_once_per_stage and has_registers and 96 <= self.tile_n <= 128

    @cached_property
    def live_floats(self) -> int:
        scales = self.tile_n // 4 if self.block_scaled and self.swap else 0  # one for each of a thread's columns
        return super().live_floats + self.overlaps_promotion * self.tile_n // 2 + scales

    @cached_property
    def stage_bytes(self) -> int:
        scales = 4 * self.block_scaled * (self.output_tile[0] + _MAX_SEGMENTS) * (self.tile_k // SCALE_BLOCK)
        return (self.tile_m + self.tile_n) * self.tile_k * self.element_bytes + scales + -scales % _STAGE_ALIGNMENT

    @classmethod
    def accepts(cls, spec: GemmSpec) -> bool:
        return not spec.is_compressed

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        super().check_spec(spec, arch)
        if spec.operand_bytes != 2 and not (spec.a_is_k_major and spec.b_is_k_major):
            raise UnsupportedError("operands of 8 or 32 bits must both be contiguous along K")

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        _, channels = self.result_tile(spec)
        if spec.block_scaled and (1 + spec.gated) * channels > _MAX_SEGMENTS * gcd(channels, SCALE_BLOCK):
            return f"a tile of {channels} channels meets the edges of too many blocks of scales"
        if spec.block_scaled and self.interleaves(spec) and self.tile_n > 64:
            return "the block scales of two interleaved weights would spill"
        if self.promotes and not spec.block_scaled and self.blocks > 1 and self.tile_k > 128:
            # ptxas merges two blocks' first promotions, `0 + partial`, although a WGMMA writes `partial` between them.
            return "CUDA 13.0's ptxas drops the first MMAs of an FP8 stage that is 256 deep and has several blocks"
        return super().why_unsupported(spec)

    def memory_us(self, problem: Problem, grid: Grid, gpu: Gpu) -> tuple[float, ...]:
        row_bytes = self.element_bytes * problem.k * problem.batches
        rows_per_cluster = self.tile_m * self.cluster_m + self.tile_n * self.cluster_n
        return (
            row_bytes * grid.down * grid.across * rows_per_cluster / _L2_BYTES,
            row_bytes * (grid.rows * min(grid.across, 2) + grid.cols * min(grid.down, 2)) / _L2_FILL_BYTES,
            row_bytes * problem.n / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
        )

    def k_tile_us(self, resident: int) -> float:
        row_bytes = self.tile_k * self.element_bytes
        read_bytes = self.tile_m // 64 * (64 + self.tile_n) * row_bytes  # each WGMMA reads both operands
        mma_us = self.tile_m * self.tile_n * row_bytes / 2 / _FMAS_PER_SM
        scaling = _SWAPPED_SCALES_SLOWDOWN if self.block_scaled and self.swap else 1
        busy = bottleneck(
            3,
            max(mma_us, self._promoting_us(mma_us) / resident) * scaling,
            read_bytes / _SHARED_BYTES_PER_SM,
            _LOAD / ((self.stages - IDLE_STAGES) * resident),
            _K_TILE,
        )
        return busy + _MULTICAST_K_TILE * (self.cluster_m * self.cluster_n > 1)

    def _promoting_us(self, mma_us: float) -> float:
        """One warpgroup's time for a stage, if it stalls to promote each block after every 128 of K."""
        if not self.promotes or self.overlaps_promotion:
            return 0
        stall = self.blocks * _PROMOTION_PER_BLOCK + self.accumulators * _PROMOTION_PER_ACCUMULATOR
        return max(mma_us * self.blocks * 64 / self.tile_m + self.tile_k // 128 * stall, _PROMOTION_SLOWDOWN * mma_us)

    def mainloop_type(self, spec: GemmSpec, lhs: OperandTile, rhs: OperandTile) -> str:
        if spec.a.dtype is WeightType.INT8:
            mode = "integers" if spec.out_dtype is SpecialType.INT32 else "converted"
        else:
            mode = "overlapped" if self.overlaps_promotion else "promoted" if self.promotes else "plain"
        operands = f"{lhs.major}, {rhs.major}, /*element bytes*/ {self.element_bytes}"
        return f"DenseMainloop<Tile, Cluster, Mma, {operands}, Accumulation::{mode}>"

    def weight_boxes(self, spec: GemmSpec, b: OperandTile) -> dict[str, tuple[int, int]]:
        return {"b": (SWIZZLE_BYTES // self.element_bytes, 8 if self.interleaves(spec) else b.box_height)}
