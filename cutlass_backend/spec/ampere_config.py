"""How the lean `cp.async` kernel, for quantised and 2:4 weights on sm80, divides its work."""

from dataclasses import dataclass

from cutlass_backend.spec.tiling import Tiling


@dataclass(frozen=True)
class AmpereConfig(Tiling):
    """`tile_m` runs along N and `tile_n` along M."""

    tile_k: int
    stages: int

    PARTS = ("async_{tile_m}x{tile_n}x{tile_k}_s{stages}",)
