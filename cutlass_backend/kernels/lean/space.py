"""Every dense config that could win on some shape."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.typed_config import TypedConfig

TILES = tuple(product((64, 128, 256), range(16, 257, 16), (32, 64, 128, 256)))
MIN_STAGES, _MAX_STAGES = 3, 12
_STAGE_BYTES = range(16 * 1024, 56 * 1024 + 1)  # smaller ones cost barriers, larger ones starve the ring
# Multicast pairs, or splits of K. Larger multicast clusters strand more SMs than they save in traffic.
CLUSTERS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 1, 8)]

# Taller tiles and shallower rings read DRAM worse, and with more tokens, WGMMA is faster.
DECODE_CONFIGS = tuple(DecodeConfig(*each, stages=4) for each in [(8, 8, 16), (8, 8, 8), (16, 8, 8), (16, 16, 8)])


@cache
def configs(**fixed: Any) -> tuple[LeanConfig, ...]:
    kind = TypedConfig if fixed else LeanConfig
    return tuple(deepened for config in _shallow_configs(kind, fixed) for deepened in deepen(config))


def _shallow_configs(kind: type[LeanConfig], fixed: dict[str, Any]) -> Iterator[LeanConfig]:
    for tile, cluster, pingpong, swap in product(TILES, CLUSTERS, (False, True), (False, True)):
        if (tile[0] + tile[1]) * tile[2] * fixed.get("element_bytes", 2) in _STAGE_BYTES:
            with suppress(SpecError):
                yield kind(*tile, MIN_STAGES, *cluster, pingpong=pingpong, swap=swap, **fixed)


def deepen(config: LeanConfig) -> list[LeanConfig]:
    """The deepest ring that fits in a whole SM, and the deepest that fits in half of one."""
    deepest = {config.ctas_per_sm: config}
    with suppress(SpecError):
        for stages in range(config.stages + 1, _MAX_STAGES + 1):
            config = replace(config, stages=stages)
            deepest[config.ctas_per_sm] = config
    return list(deepest.values())
