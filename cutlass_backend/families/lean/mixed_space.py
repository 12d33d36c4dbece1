"""Every config for a quantised weight that could win on some shape."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product

from cutlass_backend.errors import SpecError
from cutlass_backend.families.lean import space
from cutlass_backend.spec import Config, DecodeConfig, LeanConfig, MixedConfig, WeightFormat

_STAGE_BYTES = range(10 * 1024, 56 * 1024 + 1)
_CLUSTERS = [(1, 1, 1), (2, 1, 1), (1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 1, 8)]


@cache
def configs(weights: WeightFormat) -> tuple[Config, ...]:
    return *(deep for config in _shallow_configs(weights) for deep in space.deepen(config)), *_decode_configs()


def _shallow_configs(weights: WeightFormat) -> Iterator[LeanConfig]:
    for tile, cluster, pingpong in product(space.TILES, _CLUSTERS, (False, True)):
        with suppress(SpecError):
            config = MixedConfig(*tile, space.MIN_STAGES, *cluster, pingpong=pingpong, weights=weights)
            if config.stage_bytes in _STAGE_BYTES:
                yield config


def _decode_configs() -> Iterator[DecodeConfig]:
    for choice in product((16, 32, 64), (8, 16, 32), (4, 8, 16), (1, 2, 4)):
        with suppress(SpecError):
            yield DecodeConfig(*choice)
