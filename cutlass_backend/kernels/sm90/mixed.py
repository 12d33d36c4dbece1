"""The lean sm90 GEMM for W4A16 and W8A16. It dequantises the weight in registers, as the MMA's left operand.

The cost model's constants are least-squares fits to H100 timings, on shapes outside the benchmark suite.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cutlass_backend.errors import require_type
from cutlass_backend.kernels import lean
from cutlass_backend.kernels.config import bottleneck
from cutlass_backend.kernels.sm90.wgmma import (
    ATOM_TYPES,
    IDLE_STAGES,
    SWIZZLE_BYTES,
    Grid,
    Latencies,
    OperandTile,
    WgmmaConfig,
)
from cutlass_backend.spec import GemmSpec, Gpu, Problem, WeightFormat

_STAGE_ALIGNMENT = 1024
_L2_BYTES_PER_US = 1.59e7

# In microseconds. An MMA is 64 rows by 16 of K.
_MMA_PER_COLUMN = 2.86e-4
_ISSUE_PER_INSTRUCTION = 9.78e-4
_ISSUE_PER_COLUMN = 1.11e-4
_K_TILE_WAIT, _SLICE_WAIT = 0.0563, 0.0195  # which other warpgroups on the SM fill
_LOAD = 0.65


@dataclass(frozen=True)
class MixedConfig(WgmmaConfig):
    swap: bool = True
    weights: WeightFormat = field(kw_only=True)

    MAINLOOP = "mixed.cuh"
    SEARCHED_STAGE_BYTES = range(11 * 1024, 58 * 1024 + 1)
    SEARCHED_CLUSTERS = tuple((1, 1, splits) for splits in (1, 2, 3, 4, 8))
    LATENCIES = Latencies(
        launch=0.727,
        cluster_launch=0.547,
        unhidden_prologue=0.351,
        shared_sm=0.672,
        epilogue=1.47,
        epilogue_per_accumulator=1.46e-3,
        reduction_per_element=1.09e-4,
        next_split_wave=1.55,
    )

    def why_invalid(self) -> str | None:
        require_type("weights", self.weights, WeightFormat)
        if not self.swap or self.cluster_n > 1:
            return "a quantised weight is always the MMA's left operand, and is not multicast"
        if self.tile_m > (64 if self.pingpong else 128):
            return "a warpgroup dequantises 64 rows, so tile_m is at most 128, or 64 with ping-pong"
        return super().why_invalid()

    @cached_property
    def stage_bytes(self) -> int:
        weight_bytes = self.tile_m * lean.quantised_row_bytes(self.weights, self.tile_k)
        return self.tile_n * self.tile_k * 2 + weight_bytes + -weight_bytes % _STAGE_ALIGNMENT

    @cached_property
    def ctas_per_sm(self) -> int:
        has_registers = self.consumers == 1 or self.accumulators <= 32
        return super().ctas_per_sm if has_registers else 1

    @cached_property
    def slice_k(self) -> int:
        """How much of K a warp dequantises at once. Longer slices wait less often, but need more registers."""
        return self.tile_k // 2 if self.consumers * self.ctas_per_sm <= 2 else 32

    @classmethod
    def accepts(cls, spec: GemmSpec) -> bool:
        return spec.weights is not None

    @classmethod
    def spec_fields(cls, spec: GemmSpec) -> dict[str, Any]:
        return super().spec_fields(spec) | {"weights": spec.weights}

    def memory_us(self, problem: Problem, grid: Grid, gpu: Gpu) -> tuple[float, ...]:
        l2_us = grid.down * grid.across * self.stage_bytes * problem.k / self.tile_k / _L2_BYTES_PER_US
        return l2_us, lean.quantised_dram_us(self.weights, problem, gpu)

    def k_tile_us(self, resident: int) -> float:
        warpgroups = self.tile_m // 64
        mmas = warpgroups * self.tile_k // 16
        reads = 4 if self.weights.bits == 8 else 0  # bytes come in pairs, not by ldmatrix
        instructions = lean.dequantising_instructions(self.weights) + reads
        issue = _ISSUE_PER_INSTRUCTION * instructions + _ISSUE_PER_COLUMN * self.tile_n
        waits = (_K_TILE_WAIT + _SLICE_WAIT * self.tile_k / self.slice_k) / (warpgroups * resident)
        load = _LOAD / ((self.stages - IDLE_STAGES) * resident)
        return bottleneck(4, mmas * self.tile_n * _MMA_PER_COLUMN, mmas * issue + waits, load)

    def atom_types(self, lhs: OperandTile, rhs: OperandTile) -> str:
        """The weight comes from registers, in the activations' type."""
        return f"F32{ATOM_TYPES[rhs.dtype] * 2}_RS<Major::K, {rhs.major}>"

    def mainloop_type(self, spec: GemmSpec, lhs: OperandTile, rhs: OperandTile) -> str:
        return f"MixedMainloop<Tile, Cluster, Mma, {lhs.major}, {rhs.major}, Format, /*slice depth*/ {self.slice_k}>"

    def weight_boxes(self, spec: GemmSpec, b: OperandTile) -> dict[str, tuple[int, int]]:
        row_bytes = self.weights.code_bytes(b.depth) if b.k_major else b.extent
        return {"b": (min(SWIZZLE_BYTES, row_bytes), b.box_height), "scale": (b.extent, self.weights.groups(b.depth))}
