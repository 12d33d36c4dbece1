"""How the kernel for a few tokens divides its work. `tile_m` runs along N, and `tile_n` along M."""

from dataclasses import dataclass
from math import ceil

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.tiling import Tiling
from cutlass_backend.spec.formats import WeightFormat
from cutlass_backend.spec.tags import quoted

_REGISTERS_PER_SM = 65536
_MAX_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class DecodeConfig(Tiling):
    """The `mma.sync` kernel for a few tokens. Its `warps` divide K, and each keeps `stages` steps in flight."""

    warps: int
    stages: int

    PARTS = ("decode_{tile_m}x{tile_n}_w{warps}_s{stages}",)

    def __post_init__(self) -> None:
        allowed = {"tile_m": (8, 16, 32), "tile_n": (4, 8, 16, 32), "warps": (4, 8, 16), "stages": (1, 2, 3, 4)}
        for name, values in allowed.items():
            if type(value := getattr(self, name)) is not int or value not in values:
                raise SpecError(f"{name} must be one of {values}, not {quoted(value)}")
        if 4 * self.warps * max(self.tile_n, 8) * (self.tile_m + 4) > _MAX_STATIC_SHARED_BYTES:
            raise SpecError(f"invalid config {self}: its partial sums do not fit in shared memory")

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def registers(self, weights: WeightFormat | None) -> int:
        """About what a thread needs. Left alone, the compiler takes more, and fewer loads are in flight."""
        rows = self.tile_m // 8
        sides = rows * weights.side_bytes(1) // 4 if weights and weights.group_size else 0
        step = 4 * rows + sides + self.tile_n * 8 // (weights.bits if weights else 16)
        if weights:
            held = 20 + rows * (8 + 4 * ceil(self.tile_n / 8))
        else:
            held = 24 + 2 * rows + max(rows, 2) * self.tile_n // 4
        registers = held + self.stages * step
        return registers + -registers % 8

    def ctas_per_sm(self, weights: WeightFormat | None) -> int:
        return max(1, _REGISTERS_PER_SM // (self.threads * self.registers(weights)))
