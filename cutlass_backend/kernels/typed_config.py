"""How an sm90 kernel divides its work when its operands may be of other than 16 bits."""

from dataclasses import dataclass, field

from cutlass_backend.kernels.config import LeanConfig


@dataclass(frozen=True)
class TypedConfig(LeanConfig):
    """A kernel that `promotes` sums a few MMAs apart, one block of rows at a time, and adds that up in full fp32."""

    element_bytes: int = field(default=2, kw_only=True)
    promotes: bool = field(default=False, kw_only=True)

    @property
    def depths(self) -> tuple[int, ...]:
        """A line of a stage is at least 128 bytes."""
        return tuple(depth for depth in (32, 64, 128, 256) if 128 <= depth * self.element_bytes <= 512)

    @property
    def overlaps(self) -> bool:
        """Whether a second set of sums grows while the first is added up. Narrower tiles wait for memory instead."""
        is_one_run = (self.tile_m, self.tile_k, self.pingpong) == (128, 128, False)
        return self.promotes and is_one_run and 96 <= self.tile_n <= 128

    @property
    def held_floats(self) -> int:
        return self.accumulators + (self.promotes + self.overlaps) * self.tile_n // 2

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k * self.element_bytes
