"""Every config for a 2:4 weight that could win on some shape."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.lean import space
from cutlass_backend.kernels.sparse_config import SparseConfig

_STAGE_BYTES = range(13 * 1024, 68 * 1024 + 1)


@cache
def configs(element_bytes: int, promotes: bool) -> tuple[LeanConfig, ...]:
    return tuple(deep for config in _shallow_configs(element_bytes, promotes) for deep in space.deepen(config))


def _shallow_configs(element_bytes: int, promotes: bool) -> Iterator[SparseConfig]:
    for tile, cluster, pingpong in product(space.TILES, space.CLUSTERS, (False, True)):
        with suppress(SpecError):
            config = SparseConfig(
                *tile, space.MIN_STAGES, *cluster, pingpong=pingpong, element_bytes=element_bytes, promotes=promotes
            )
            if config.stage_bytes in _STAGE_BYTES:
                yield config
