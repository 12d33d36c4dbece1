"""The lean sm90 GEMM for 2:4 weights of 16 bits or in FP8, which are the MMA's left operand.

The cost model counts bytes of K, in which both widths are alike. Its constants are fitted to H200 timings;
see docs/tuning.md.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.config import bottleneck
from cutlass_backend.kernels.sm90.cost import IDLE_STAGES, Grid, Latencies
from cutlass_backend.kernels.sm90.wgmma import SWIZZLE_BYTES, OperandTile, WgmmaConfig
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem, WeightType
from cutlass_backend.spec.formats import ATOM_DEPTH, METADATA_BYTES

# Rates, per microsecond.
_SHARED_BYTES_PER_SM = 1.87e5
_L2_BYTES = 1.97e7
_L2_FILL_BYTES = 6.75e6
_DRAM_EFFICIENCY = 0.874

# Latencies, in microseconds.
_LOAD = 0.451
_K_TILE = 0.171
_COPY = 0.0387  # TMA's time for each 64 rows of a box, however short they are
_MULTICAST_K_TILE = 0.01
_PROMOTION_PER_ACCUMULATOR = 1.60e-3


@dataclass(frozen=True)
class SparseConfig(WgmmaConfig):
    swap: bool = True

    MAINLOOP = "sparse.cuh"
    SEARCHED_STAGE_BYTES = range(13 * 1024, 68 * 1024 + 1)
    LATENCIES = Latencies(
        launch=1.66,
        cluster_launch=0.206,
        unhidden_setup=0.356,
        shared_sm=0.459,
        epilogue=0.489,
        epilogue_per_accumulator=1.16e-3,
        epilogue_per_subtile=0.0255,
        reduction_per_element=1.09e-4,
        next_split_wave=3.52,
        stream_k=1.2,
        stream_k_slowdown=0.125,
        stream_k_per_element=8.81e-5,
    )

    def why_invalid(self) -> str | None:
        return super().why_invalid() if self.swap else "a sparse weight is always the MMA's left operand"

    @cached_property
    def weight_bytes(self) -> int:
        """What one stage holds of the values and the metadata, which comes in whole atoms."""
        return self.tile_m * (self.tile_k // 2 * self.element_bytes + ceil(self.tile_k / ATOM_DEPTH) * METADATA_BYTES)

    @cached_property
    def stage_bytes(self) -> int:
        return self.tile_n * self.tile_k * self.element_bytes + self.weight_bytes

    @classmethod
    def accepts(cls, spec: GemmSpec) -> bool:
        return spec.sparse

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        super().check_spec(spec, arch)
        if spec.operands is WeightType.INT8 or spec.e5m2:
            raise UnsupportedError("the only 8-bit operands that sparse kernels take are e4m3")
        if spec.gated:
            raise UnsupportedError("there are no gated kernels for 2:4 weights")
        if not (spec.a_is_k_major and spec.b_is_k_major):
            raise UnsupportedError("with a sparse weight, both operands must be contiguous along K")

    @property
    def is_batch_invariant(self) -> bool:
        """FP8 partial sums are promoted once for each stage, so its depth decides their rounding."""
        return super().is_batch_invariant and (not self.promotes or self.tile_k == 256)

    def memory_us(self, problem: Problem, grid: Grid, gpu: Gpu) -> tuple[float, ...]:
        b_bytes = problem.n * (problem.k * (self.element_bytes / 2 + 1 / 8))
        a_bytes = problem.m * problem.k * self.element_bytes
        stage_bytes = self.weight_bytes * self.cluster_m + (self.stage_bytes - self.weight_bytes) * self.cluster_n
        cluster_bytes = problem.k / self.tile_k * stage_bytes
        return (
            grid.down * grid.across * cluster_bytes / _L2_BYTES,
            (b_bytes * min(grid.across, 2) + a_bytes * min(grid.down, 2)) / _L2_FILL_BYTES,
            b_bytes / (gpu.peak_bytes_per_us * _DRAM_EFFICIENCY),
        )

    def k_tile_us(self, resident: int) -> float:
        """A sparse MMA waits for shared memory, not for the tensor cores."""
        row_bytes = self.tile_k * self.element_bytes
        read_bytes = self.tile_m // 64 * (32 + self.tile_n) * row_bytes
        copied_rows = self.tile_m * max(row_bytes // 256, 1) + self.tile_n * row_bytes // 128
        busy = bottleneck(
            3,
            read_bytes / _SHARED_BYTES_PER_SM + _PROMOTION_PER_ACCUMULATOR * self.accumulators * self.promotes,
            copied_rows / 64 * _COPY,
            _LOAD / ((self.stages - IDLE_STAGES) * resident),
            _K_TILE / resident,
        )
        return busy + _MULTICAST_K_TILE * (self.cluster_m * self.cluster_n > 1)

    def mma_atom(self, lhs: OperandTile, rhs: OperandTile) -> str:
        return f"SPARSE::GMMA_64x{self.tile_n}x{64 // self.element_bytes}_{self.atom_types(lhs, rhs)}"

    def mainloop_type(self, spec: GemmSpec, lhs: OperandTile, rhs: OperandTile) -> str:
        options = f"/*element bytes*/ {self.element_bytes}, /*promotes*/ {str(self.promotes).lower()}"
        return f"SparseMainloop<Tile, Cluster, Mma, {options}>"

    def weight_boxes(self, spec: GemmSpec, b: OperandTile) -> dict[str, tuple[int, int]]:
        return {"b": (min(SWIZZLE_BYTES // self.element_bytes, b.depth // 2), b.box_height)}
