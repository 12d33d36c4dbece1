"""How the kernel for 2:4 weights divides its work. `tile_m` runs along N and `tile_n` along M."""

from dataclasses import dataclass
from math import ceil

from cutlass_backend.kernels.typed_config import TypedConfig
from cutlass_backend.spec.formats import ATOM_DEPTH, METADATA_BYTES


@dataclass(frozen=True)
class SparseConfig(TypedConfig):
    swap: bool = True

    def _flaw(self) -> str | None:
        if not self.swap:
            return "a sparse weight is always the MMA's left operand"
        return super()._flaw()

    @property
    def overlaps(self) -> bool:
        return False

    @property
    def weight_bytes(self) -> int:
        """What one stage holds of the values and the metadata, which comes in whole atoms."""
        return self.tile_m * (self.tile_k // 2 * self.element_bytes + ceil(self.tile_k / ATOM_DEPTH) * METADATA_BYTES)

    @property
    def stage_bytes(self) -> int:
        return self.tile_n * self.tile_k * self.element_bytes + self.weight_bytes
