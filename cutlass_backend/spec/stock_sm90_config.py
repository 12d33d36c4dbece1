"""How a kernel from CUTLASS 3.x's `CollectiveBuilder` divides its work."""

from dataclasses import dataclass

from cutlass_backend.spec.tags import Arch, Family
from cutlass_backend.spec.tiling import Tiling


@dataclass(frozen=True)
class StockSm90Config(Tiling):
    """Tile and cluster extents are in the MMA's frame: with `swap`, `tile_m` runs along N."""

    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    pingpong: bool = False
    stream_k: bool = False
    swap: bool = False

    FAMILY = Family.STOCK
    ARCH = Arch.SM90
    PARTS = ("stock_{tile_m}x{tile_n}x{tile_k}", "c{cluster_m}x{cluster_n}", "pingpong", "stream_k", "swap")
