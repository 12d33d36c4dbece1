"""How the WGMMA kernel for quantised weights divides its work. `tile_m` runs along N, and `tile_n` along M."""

from dataclasses import dataclass, field

from cutlass_backend.errors import require_type
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.spec.formats import WeightFormat

_STAGE_ALIGNMENT = 1024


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
