"""How the kernel for 2:4 weights divides its work. `tile_m` runs along N and `tile_n` along M."""

from dataclasses import dataclass, field
from math import ceil

from cutlass_backend.spec.config import LeanConfig
from cutlass_backend.spec.sparsity import ATOM_DEPTH, METADATA_BYTES


@dataclass(frozen=True)
class SparseConfig(LeanConfig):
    """A kernel that `promotes` adds each stage's sums to a second set of accumulators, in full fp32."""

    swap: bool = True
    element_bytes: int = field(default=2, kw_only=True)
    promotes: bool = field(default=False, kw_only=True)

    def _flaw(self) -> str | None:
        if not self.swap:
            return "a sparse weight is always the MMA's left operand"
        if self.tile_k * self.element_bytes < 128:
            return "tile_k must be at least 128 for 8-bit operands"
        return super()._flaw()

    @property
    def held_floats(self) -> int:
        return self.accumulators * (1 + self.promotes)

    @property
    def weight_bytes(self) -> int:
        """What one stage holds of the values and the metadata, which comes in whole atoms."""
        return self.tile_m * (self.tile_k // 2 * self.element_bytes + ceil(self.tile_k / ATOM_DEPTH) * METADATA_BYTES)

    @property
    def stage_bytes(self) -> int:
        return self.tile_n * self.tile_k * self.element_bytes + self.weight_bytes
