"""How a kernel from CUTLASS 3.x's `CollectiveBuilder` divides its work."""

from dataclasses import dataclass

from cutlass_backend.kernels.tiling import Tiling
from cutlass_backend.spec.tags import Arch, Family

_WARPGROUP_THREADS = 128
_WGMMA_ROWS = 64


@dataclass(frozen=True)
class StockSm90Config(Tiling):
    """Tile and cluster extents are in the MMA's frame: with `swap`, `tile_m` runs along N.

    Two warpgroups share each tile, or with `pingpong` take turns. The stages fill what shared memory is left.
    With `stream_k`, CUTLASS shares out the tiles of an uneven wave along K, and adds the parts in a fixed order.
    """

    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    pingpong: bool = False
    stream_k: bool = False
    swap: bool = False

    FAMILY = Family.STOCK
    ARCH = Arch.SM90
    PARTS = ("stock_{tile_m}x{tile_n}x{tile_k}", "c{cluster_m}x{cluster_n}", "pingpong", "stream_k", "swap")

    def _flaw(self) -> str | None:
        if self.tile_m % self.rows_at_once:
            return f"tile_m must be a multiple of {_WGMMA_ROWS} with pingpong, and of {2 * _WGMMA_ROWS} without"
        if self.stream_k and (self.pingpong or self.cluster_size > 1):
            return "stream_k cannot be combined with pingpong or a cluster"
        return None

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def warpgroups_per_tile(self) -> int:
        return 1 if self.pingpong else 2

    @property
    def rows_at_once(self) -> int:
        """What one WGMMA from each of a tile's warpgroups covers."""
        return _WGMMA_ROWS * self.warpgroups_per_tile

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.tile_m * self.tile_n // (_WARPGROUP_THREADS * self.warpgroups_per_tile)
