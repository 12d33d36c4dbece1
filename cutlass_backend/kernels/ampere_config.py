"""How the lean `cp.async` kernel, for quantised and 2:4 weights on sm80, divides its work."""

from dataclasses import dataclass
from math import gcd

from cutlass_backend.kernels.tiling import Tiling
from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.tags import Arch

CHUNK_DEPTH = 32  # what a warp multiplies at once
_STAGE_ALIGNMENT = 128
_RESERVED_BYTES = 1024  # of shared memory, for each CTA


@dataclass(frozen=True)
class AmpereConfig(Tiling):
    """`tile_m` runs along N and `tile_n` along M. The warps divide the tile along all three of its extents."""

    tile_k: int
    stages: int
    warps_m: int
    warps_n: int
    warps_k: int

    PARTS = ("async_{tile_m}x{tile_n}x{tile_k}_w{warps_m}x{warps_n}x{warps_k}_s{stages}",)
    ARCH = Arch.SM80

    def _flaw(self) -> str | None:
        rules = {
            "tile_m must be 16, 32, 64, 128 or 256": self.tile_m in (16, 32, 64, 128, 256),
            "tile_k must be 64, 128 or 256": self.tile_k in (64, 128, 256),
            "there must be 2 to 8 stages": 2 <= self.stages <= 8,
            "there must be 4 or 8 warps": self.warps in (4, 8),
            "a warp's part of the tile must be a multiple of 16x8x32": not (
                self.tile_m % (16 * self.warps_m)
                or self.tile_n % (8 * self.warps_n)
                or self.tile_k % (CHUNK_DEPTH * self.warps_k)
            ),
            "a warp's part of the tile must be at most 64x64, to fit in registers": max(self.warp_tile) <= 64,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)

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
    def chunks(self) -> int:
        """That a warp multiplies in one stage."""
        return self.tile_k // (CHUNK_DEPTH * self.warps_k)

    @property
    def accumulators(self) -> int:
        rows, cols = self.warp_tile
        return rows * cols // 32

    @property
    def ctas_by_registers(self) -> int:
        """How many the compiler must leave room for on an SM, with 128 or 255 registers for each thread."""
        return (16 if self.accumulators <= 32 else 8) // self.warps

    def weight_bytes(self, spec: GemmSpec) -> int:
        """What one stage holds of the codes, scales and zeros, or of the values and metadata."""
        if not spec.weights:
            return self.tile_m * (self.tile_k + self.tile_k // 8)
        sides = spec.weights.side_bytes(self.tile_k) if spec.weights.group_size else 0
        return self.tile_m * (spec.weights.code_bytes(self.tile_k) + sides)

    def stage_bytes(self, spec: GemmSpec) -> int:
        size = 2 * self.tile_n * self.tile_k + self.weight_bytes(spec)
        return size + -size % _STAGE_ALIGNMENT

    def shared_bytes(self, spec: GemmSpec) -> int:
        """The ring, or the sums that the epilogue stages in its place."""
        staged_lines = self.warps_k * self.warps_n * gcd(self.warp_tile[1], 32)
        return max(self.stages * self.stage_bytes(spec), staged_lines * (self.tile_m + 4) * 4)

    def ctas_per_sm(self, spec: GemmSpec, available: int) -> int:
        """On a GPU that has so much shared memory for one CTA. Zero if it does not fit."""
        return min(self.ctas_by_registers, (available + _RESERVED_BYTES) // (self.shared_bytes(spec) + _RESERVED_BYTES))
