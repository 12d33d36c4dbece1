"""Every config of the `cp.async` kernel that could win on some shape."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.ampere_config import AmpereConfig
from cutlass_backend.spec import GemmSpec

_TILES = tuple(product((16, 32, 64, 128, 256), (8, 16, 32, 48, 64, 96, 128, 192, 256), (64, 128, 256)))
_WARPS = tuple(product((1, 2, 4, 8), (1, 2, 4), (1, 2, 4, 8)))
_STAGES = range(3, 7)
_MIN_STAGE_BYTES = 4 * 1024  # smaller ones cost barriers
_MAX_CHUNKS = 4  # for a warp in one stage; more only make the loop longer


@lru_cache(maxsize=64)
def configs(spec: GemmSpec, shared_bytes: int) -> tuple[AmpereConfig, ...]:
    """With the deepest ring for each number of CTAs that can share an SM."""
    deepest = {}
    for shallow in _shallow_configs():
        if shallow.stage_bytes(spec) >= _MIN_STAGE_BYTES:
            for config in (replace(shallow, stages=stages) for stages in _STAGES):
                if not (ctas := config.ctas_per_sm(spec, shared_bytes)):
                    break
                deepest[shallow, ctas] = config
    return tuple(deepest.values())


@cache
def _shallow_configs() -> tuple[AmpereConfig, ...]:
    return tuple(config for config in _valid_configs() if _uses_warps_well(config))


def _valid_configs() -> Iterator[AmpereConfig]:
    for tile, warps in product(_TILES, _WARPS):
        if warps[0] * warps[1] * warps[2] in (4, 8):
            with suppress(SpecError):
                yield AmpereConfig(*tile, _STAGES[0], *warps)


def _uses_warps_well(config: AmpereConfig) -> bool:
    """Warps that divide the tokens repeat each other's dequantising, and those that divide the rows their reads."""
    rows, cols = config.warp_tile
    return config.chunks <= _MAX_CHUNKS and (config.warps_n == 1 or cols > 32) and (config.warps_m == 1 or rows >= 32)
