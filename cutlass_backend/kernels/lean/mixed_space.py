"""Every config for a quantised weight that could win on some shape."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.kernel import Config
from cutlass_backend.kernels.lean import space
from cutlass_backend.kernels.mixed_config import MixedConfig
from cutlass_backend.spec import WeightFormat

_STAGE_BYTES = range(11 * 1024, 58 * 1024 + 1)
_SPLITS = (1, 2, 3, 4, 8)
_MAX_REGISTERS = {4: 208, 8: 208, 16: 104}  # by warps; with more, the estimate's error would spill
_DECODE_TILES = ((16, 4), (16, 8), (32, 8), (16, 16), (32, 16), (32, 32))


@cache
def configs(weights: WeightFormat) -> tuple[Config, ...]:
    return *(deep for config in _shallow_configs(weights) for deep in space.deepen(config)), *decode_configs(weights)


def _shallow_configs(weights: WeightFormat) -> Iterator[LeanConfig]:
    for tile, split_k, pingpong in product(space.TILES, _SPLITS, (False, True)):
        with suppress(SpecError):
            config = MixedConfig(*tile, space.MIN_STAGES, split_k=split_k, pingpong=pingpong, weights=weights)
            if config.stage_bytes in _STAGE_BYTES:
                yield config


def decode_configs(weights: WeightFormat) -> Iterator[DecodeConfig]:
    for tile, warps, stages in product(_DECODE_TILES, (4, 8, 16), (1, 2, 3, 4)):
        with suppress(SpecError):
            config = DecodeConfig(*tile, warps, stages)
            if 8 <= warps * stages <= 32 and config.registers(weights) <= _MAX_REGISTERS[warps]:
                yield config
