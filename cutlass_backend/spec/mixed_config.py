"""How the two kernels for quantised weights divide their work. In both, `tile_m` runs along N and `tile_n` along M."""

from dataclasses import dataclass, field
from math import ceil

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.config import LeanConfig
from cutlass_backend.spec.text import quoted
from cutlass_backend.spec.tiling import Tiling
from cutlass_backend.spec.weights import WeightFormat

_STAGE_ALIGNMENT = 1024
_REGISTERS_PER_SM = 65536
_MAX_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class MixedConfig(LeanConfig):
    """The sm90 kernel, whose stages hold codes."""

    swap: bool = True
    weights: WeightFormat = field(kw_only=True)

    def _flaw(self) -> str | None:
        require_type("weights", self.weights, WeightFormat)
        if not self.swap or self.cluster_n > 1:
            return "a quantised weight is always the MMA's left operand, and is not multicast"
        if self.tile_m > (64 if self.pingpong else 128):
            return "a warpgroup dequantises 64 rows, so tile_m is at most 128, or 64 with ping-pong"
        return super()._flaw()

    @property
    def weight_bytes(self) -> int:
        """What one stage holds of the codes, scales and zeros."""
        sides = self.weights.side_bytes(self.tile_k) if self.weights.group_size else 0
        return self.tile_m * (self.weights.code_bytes(self.tile_k) + sides)

    @property
    def stage_bytes(self) -> int:
        return self.tile_n * self.tile_k * 2 + self.weight_bytes + -self.weight_bytes % _STAGE_ALIGNMENT

    @property
    def ctas_per_sm(self) -> int:
        fits = self.consumers == 1 or self.accumulators <= 32
        return super().ctas_per_sm if fits else 1

    @property
    def slice_k(self) -> int:
        """How much of K a warp dequantises at once. Longer slices wait less often, but need more registers."""
        return self.tile_k // 2 if self.consumers * self.ctas_per_sm <= 2 else 32


@dataclass(frozen=True)
class DecodeConfig(Tiling):
    """The `mma.sync` kernel for a few tokens. Its `warps` divide K, and each keeps `stages` steps in flight."""

    warps: int
    stages: int

    PARTS = ("decode_{tile_m}x{tile_n}_w{warps}_s{stages}",)

    def __post_init__(self) -> None:
        allowed = {"tile_m": (16, 32), "tile_n": (4, 8, 16, 32), "warps": (4, 8, 16), "stages": (1, 2, 3, 4)}
        for name, values in allowed.items():
            if type(value := getattr(self, name)) is not int or value not in values:
                raise SpecError(f"{name} must be one of {values}, not {quoted(value)}")
        if 4 * self.warps * max(self.tile_n, 8) * (self.tile_m + 4) > _MAX_STATIC_SHARED_BYTES:
            raise SpecError(f"invalid config {self}: its partial sums do not fit in shared memory")

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def registers(self, weights: WeightFormat) -> int:
        """About what a thread needs. Left alone, the compiler takes more, and fewer loads are in flight."""
        rows = self.tile_m // 8
        sides = rows * weights.side_bytes(1) // 4 if weights.group_size else 0
        step = 4 * rows + sides + self.tile_n * 8 // weights.bits
        registers = 20 + rows * (8 + 4 * ceil(self.tile_n / 8)) + self.stages * step
        return registers + -registers % 8

    def ctas_per_sm(self, weights: WeightFormat) -> int:
        return max(1, _REGISTERS_PER_SM // (self.threads * self.registers(weights)))
