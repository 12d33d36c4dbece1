"""The lean sm90 GEMM for W4A16 and W8A16. It dequantises the weight in registers, as the MMA's left operand.

The cost model's constants are fitted to H200 timings; see docs/tuning.md.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.kernels import lean
from cutlass_backend.kernels.config import bottleneck
from cutlass_backend.kernels.sm90.cost import IDLE_STAGES, Grid, Latencies
from cutlass_backend.kernels.sm90.wgmma import ATOM_TYPES, SWIZZLE_BYTES, OperandTile, WgmmaConfig
from cutlass_backend.spec import GemmSpec, Gpu, Problem, WeightFormat, Zeros

_STAGE_ALIGNMENT = 1024
_WIDEST_SCALED_SUMS = 32
_L2_BYTES_PER_US = 1.75e7

# In microseconds. An MMA is 64 rows by 16 of K.
_MMA_PER_COLUMN = 3.08e-4
_ISSUE_PER_INSTRUCTION = 1.15e-3
_ISSUE_PER_COLUMN = 9.51e-5
_K_TILE_WAIT = 0.0549  # other warpgroups on the SM fill both waits
_SLICE_WAIT = 0.0189
_LOAD = 0.385
_SCALING_INSTRUCTIONS = 4.01  # of each MMA, which scaled sums replace
_FMAS_PER_COLUMN = 13.6


@dataclass(frozen=True)
class MixedConfig(WgmmaConfig):
    swap: bool = True
    scaled_sums: bool = False  # whether a group's scale multiplies its fp32 sums, which is cheaper in a narrow tile
    weights: WeightFormat = field(kw_only=True)

    NAME_FORMAT = (*WgmmaConfig.NAME_FORMAT, "scaled_sums")
    MAINLOOP = "mixed.cuh"
    SEARCHED_STAGE_BYTES = range(11 * 1024, 58 * 1024 + 1)
    SEARCHED_CLUSTERS = tuple((1, 1, splits) for splits in (1, 2, 3, 4, 8))
    LATENCIES = Latencies(
        launch=1.4,
        cluster_launch=0.434,
        unhidden_setup=0.343,
        shared_sm=0.235,
        epilogue=0.716,
        epilogue_per_accumulator=7.67e-4,
        epilogue_per_subtile=0.0166,
        reduction_per_element=8.42e-5,
        next_split_wave=2.01,
        stream_k=1.44,
        stream_k_slowdown=0.0598,
        stream_k_per_element=6.39e-5,
    )

    def why_invalid(self) -> str | None:
        require_type("weights", self.weights, WeightFormat)
        if not self.swap or self.cluster_n > 1:
            return "a quantised weight is always the MMA's left operand, and is not multicast"
        if self.tile_m > (64 if self.pingpong else 128):
            return "a warpgroup dequantises 64 rows, so tile_m is at most 128, or 64 with ping-pong"
        if self.scaled_sums and (self.weights.zeros is Zeros.OFFSET or (self.weights.group_size or 0) < self.slice_k):
            return "scaled sums need grouped scales with no offsets, and a group for all that is dequantised at once"
        if self.scaled_sums and self.tile_n > _WIDEST_SCALED_SUMS:
            return f"with scaled sums, tile_n is at most {_WIDEST_SCALED_SUMS}"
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
        return spec.weights is not None and not spec.quantizes_activations

    @classmethod
    def spec_fields(cls, spec: GemmSpec) -> dict[str, Any]:
        return super().spec_fields(spec) | {"weights": spec.weights}

    @property
    def is_batch_invariant(self) -> bool:
        return super().is_batch_invariant and not self.scaled_sums

    def _schedules(self) -> Iterator[WgmmaConfig]:
        for config in super()._schedules():
            yield config
            # A shorter slice has too few weights to repay the FMAs on its sums.
            if isinstance(config, MixedConfig) and config.slice_k > 2 * config.tile_n:
                with suppress(SpecError):
                    yield replace(config, scaled_sums=True)

    def memory_us(self, problem: Problem, grid: Grid, gpu: Gpu) -> tuple[float, ...]:
        l2_us = grid.down * grid.across * self.stage_bytes * problem.k / self.tile_k / _L2_BYTES_PER_US
        return l2_us, lean.quantised_dram_us(self.weights, problem, gpu)

    def k_tile_us(self, resident: int) -> float:
        warpgroups = self.tile_m // 64
        mmas = warpgroups * self.tile_k // 16
        reads = 4 if self.weights.bits == 8 else 0  # bytes come in pairs, not by ldmatrix
        instructions = lean.dequantising_instructions(self.weights) + reads
        instructions -= self.scaled_sums * (_SCALING_INSTRUCTIONS - _FMAS_PER_COLUMN * self.tile_n / self.slice_k)
        issue = _ISSUE_PER_INSTRUCTION * instructions + _ISSUE_PER_COLUMN * self.tile_n
        waits = (_K_TILE_WAIT + _SLICE_WAIT * self.tile_k / self.slice_k) / (warpgroups * resident)
        load = _LOAD / ((self.stages - IDLE_STAGES) * resident)
        return bottleneck(4, mmas * self.tile_n * _MMA_PER_COLUMN, mmas * issue + waits, load)

    def atom_types(self, lhs: OperandTile, rhs: OperandTile) -> str:
        """The weight comes from registers, in the activations' type."""
        return f"F32{ATOM_TYPES[rhs.dtype] * 2}_RS<Major::K, {rhs.major}>"

    def mainloop_type(self, spec: GemmSpec, lhs: OperandTile, rhs: OperandTile) -> str:
        options = f"/*slice depth*/ {self.slice_k}, /*scales sums*/ {str(self.scaled_sums).lower()}"
        return f"MixedMainloop<Tile, Cluster, Mma, {lhs.major}, {rhs.major}, Format, {options}>"

    def weight_boxes(self, spec: GemmSpec, b: OperandTile) -> dict[str, tuple[int, int]]:
        row_bytes = self.weights.code_bytes(b.depth) if b.k_major else b.extent
        return {"b": (min(SWIZZLE_BYTES, row_bytes), b.box_height), "scale": (b.extent, self.weights.groups(b.depth))}
