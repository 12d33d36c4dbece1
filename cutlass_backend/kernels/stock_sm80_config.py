"""How a CUTLASS 2.x kernel divides its work."""

from dataclasses import dataclass

from cutlass_backend.kernels.tiling import Tiling
from cutlass_backend.spec.tags import Arch, Family


@dataclass(frozen=True)
class StockSm80Config(Tiling):
    """With `swap`, which a sparse weight needs, `tile_m` runs along N."""

    tile_k: int
    stages: int
    warps_m: int
    warps_n: int
    vector: int = 8  # activations in one load; the contiguous extents must be multiples of it
    swap: bool = False

    FAMILY = Family.STOCK
    ARCH = Arch.SM80
    PARTS = ("stock_{tile_m}x{tile_n}x{tile_k}_s{stages}_w{warps_m}x{warps_n}", "v{vector}", "swap")

    def _flaw(self) -> str | None:
        if self.vector not in (1, 2, 4, 8):
            return "vector must be 1, 2, 4 or 8"
        if (self.vector == 1) != (self.stages == 2) or self.stages < 2:
            return "cp.async needs three stages or more, and a vector of 1, which it cannot copy, needs two"
        return None
