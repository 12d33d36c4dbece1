"""How a lean sm90 kernel divides its work, what that costs in resources, and which choices are valid."""

from dataclasses import dataclass
from math import ceil

from cutlass_backend.kernels.tiling import Tiling
from cutlass_backend.spec.gemm import MAX_SHARED_BYTES

HALF_SM_SHARED_BYTES = 115_712  # the most at which two CTAs share an SM
MAX_STAGES = 32
MAX_HELD_FLOATS = 208


@dataclass(frozen=True)
class LeanConfig(Tiling):
    """Tile and cluster extents are in the MMA's frame: with `swap`, `tile_m` runs along N."""

    tile_k: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    pingpong: bool = False
    swap: bool = False

    PARTS = ("{tile_m}x{tile_n}x{tile_k}_s{stages}", "c{cluster_m}x{cluster_n}", "k{split_k}", "pingpong", "swap")

    def _flaw(self) -> str | None:
        if self.tile_m not in (64, 128, 256):
            return "tile_m must be 64, 128 or 256"
        if self.tile_k not in self.depths:
            return f"tile_k must be one of {self.depths}"
        if self.tile_n % 16 or self.tile_n > 256:
            return "tile_n must be a multiple of 16, up to 256"
        if not 2 <= self.stages <= MAX_STAGES:
            return f"stages must be from 2 to {MAX_STAGES}"
        if self.cluster_size > 8:
            return "a cluster holds at most 8 CTAs, splits of K included"
        if self.pingpong and self.split_k > 1:
            return "ping-pong needs several tiles for each CTA, and split-K has one"
        if self.held_floats > MAX_HELD_FLOATS:
            return f"{self.held_floats} accumulators for each thread would spill"
        if self.shared_bytes > MAX_SHARED_BYTES:
            return f"it needs {self.shared_bytes} bytes of shared memory, and an SM has {MAX_SHARED_BYTES}"
        return None

    @property
    def depths(self) -> tuple[int, ...]:
        return 64, 128, 256

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def consumers(self) -> int:
        """Warpgroups that issue MMAs."""
        return 2 if self.pingpong or self.tile_m > 64 else 1

    @property
    def accumulators(self) -> int:
        """For each consumer thread."""
        return self.tile_m * self.tile_n // (128 if self.pingpong else 128 * self.consumers)

    @property
    def blocks(self) -> int:
        """Of 64 rows, for each consumer."""
        return 2 * self.accumulators // self.tile_n

    @property
    def held_floats(self) -> int:
        """What each consumer thread holds through the mainloop."""
        return self.accumulators

    @property
    def threads(self) -> int:
        """The producer is one warp, or a whole warpgroup when the consumers need its registers."""
        return 128 * self.consumers + (128 if self.consumers == 2 and self.held_floats > 96 else 32)

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k * 2

    @property
    def store_buffers(self) -> int:
        """A warp with several slabs to store gets a second buffer, if the stages leave room."""
        room = HALF_SM_SHARED_BYTES if self.ctas_per_sm == 2 else MAX_SHARED_BYTES
        return 2 if self.accumulators > 32 and self._shared_bytes(2) <= room else 1

    @property
    def shared_bytes(self) -> int:
        """The size of `Gemm::Shared`, which each kernel asserts."""
        return self._shared_bytes(self.store_buffers)

    def _shared_bytes(self, store_buffers: int) -> int:
        warps = 4 * self.consumers
        inbox = ceil(warps / self.split_k) * (self.split_k - 1) * self.accumulators * 128
        staging = warps * store_buffers * 32 * min(64, self.tile_n)
        barriers = 1024
        return max(self.stages * self.stage_bytes, inbox) + staging + barriers

    @property
    def ctas_per_sm(self) -> int:
        """A second slot lets the next kernel start its prologue beside this one."""
        few_registers = self.held_floats <= (48 if self.consumers == 2 else 128)
        return 2 if few_registers and self._shared_bytes(1) <= HALF_SM_SHARED_BYTES else 1
