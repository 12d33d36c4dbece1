"""Every config that builds well: `cutlass_library`'s tiles and clusters, less those that do not fit an SM."""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.kernel import Config
from cutlass_backend.kernels.stock.epilogue import with_scales
from cutlass_backend.kernels.stock.sm90.support import weight_bytes
from cutlass_backend.kernels.stock_sm90_config import StockSm90Config
from cutlass_backend.spec import Broadcast, GemmSpec, Gpu
from cutlass_backend.spec.formats import ATOM_DEPTH

# `cutlass_library` grades shapes by how exotic they are. These admit powers of two, and pairs of CTAs.
_WGMMA_LEVEL = _CLUSTER_LEVEL = 2
_EXTENTS = range(16, 257)
_PROMOTION_DEPTH = 128  # FP8 sums move to fp32 this often, and never within a stage

_SUBTILE_COLUMNS = 32  # the epilogue works on so many at a time
_STORE_STAGES, _LOAD_STAGES = 2, 4
_BARRIER_AND_PADDING_BYTES = 4096

# Of a consumer's 232 registers, what is left beside addresses and the scheduler's state.
_MAINLOOP_REGISTERS, _EPILOGUE_REGISTERS = 160, 176
_INPUT_REGISTERS = {Broadcast.SCALAR: 1, Broadcast.ROW: 8, Broadcast.COLUMN: 8, Broadcast.FULL: 16}


def configs(spec: GemmSpec) -> Iterator[StockSm90Config]:
    switches = product([False, True], repeat=3)
    for tile, cluster, (pingpong, stream_k, swap) in product(_tiles(bool(spec.operands)), _clusters(), switches):
        with suppress(SpecError):
            config = StockSm90Config(*tile, *cluster, pingpong=pingpong, stream_k=stream_k, swap=swap)
            if not config_obstacle(spec, config):
                yield config


def config_obstacle(spec: GemmSpec, config: Config) -> str | None:
    assert isinstance(config, StockSm90Config)
    tiles = _tiles(bool(spec.operands))
    if (config.tile_m, config.tile_n, config.tile_k) not in tiles:
        extents = ", ".join(str(sorted(set(axis))) for axis in zip(*tiles, strict=True))
        return f"its tile is not one of CUTLASS's, whose extents are {extents}"
    if (config.cluster_m, config.cluster_n) not in _clusters():
        return "a cluster has at most two CTAs"
    if (spec.weights or spec.sparse) and not config.swap:
        return "a quantised or sparse weight must be the MMA's left operand, so it needs swap"
    if spec.sparse and config.tile_k < ATOM_DEPTH:
        return f"the metadata is laid out for a tile_k of {ATOM_DEPTH} or more"
    if _promotes(spec) and config.tile_k > _PROMOTION_DEPTH:
        return f"without fast_accumulation, tile_k must be {_PROMOTION_DEPTH}"
    if _spills(spec, config):
        return "it would spill registers"
    if stages(spec, config) < 2:
        return "shared memory would not hold two stages"
    return None


def line_bytes(spec: GemmSpec, depth: int) -> tuple[float, float]:
    """Of a row of `a` and a column of `b`, which has a bit of metadata for each value if it is sparse."""
    b = weight_bytes(spec) / 2 + 1 / 8 if spec.sparse else weight_bytes(spec)
    return depth * spec.operand_bytes, depth * b


def stage_bytes(spec: GemmSpec, config: StockSm90Config) -> float:
    (rows, cols), (a, b) = config.output_tile, line_bytes(spec, config.tile_k)
    return rows * a + cols * b


def stages(spec: GemmSpec, config: StockSm90Config) -> int:
    """At least: the builder has the exact sizes."""
    subtile = config.rows_at_once * min(config.tile_n, _SUBTILE_COLUMNS)
    subtiles = config.tile_m * config.tile_n // subtile
    taken = _BARRIER_AND_PADDING_BYTES + subtile * spec.dtype.bytes * min(subtiles, _STORE_STAGES)
    for node in with_scales(spec).inputs:
        is_full = node.broadcast is Broadcast.FULL
        taken += node.dtype.bytes * (subtile * min(subtiles, _LOAD_STAGES) if is_full else config.tile_n)
    return int((Gpu().shared_bytes - taken) // stage_bytes(spec, config))


def _promotes(spec: GemmSpec) -> bool:
    return bool(spec.operands) and not spec.fast_accumulation


def _spills(spec: GemmSpec, config: StockSm90Config) -> bool:
    mainloop = config.accumulators * (2 if _promotes(spec) else 1)
    if spec.weights:  # a whole stage of converted weights: 4 registers for each WGMMA, which is 16 deep
        mainloop += config.tile_m // config.rows_at_once * config.tile_k // 4
    epilogue = config.accumulators + sum(_INPUT_REGISTERS[x.broadcast] for x in with_scales(spec).inputs)
    return mainloop > _MAINLOOP_REGISTERS or epilogue > _EPILOGUE_REGISTERS


def _shapes() -> Any:
    return importlib.import_module("cutlass_library.sm90_shapes")


@cache
def _tiles(is_fp8: bool) -> tuple[tuple[int, int, int], ...]:
    shapes = _shapes()
    wgmmas = shapes.SM90_WGMMA_SHAPES_FP8_DENSE if is_fp8 else shapes.SM90_WGMMA_SHAPES_FP16_BF16_DENSE
    tiles = {
        (m * down, n * across, k * deep)
        for (m, n, k), level in wgmmas.items()
        for down, across, deep in shapes.SM90_MMA_MULTIPLIERS
        if level <= _WGMMA_LEVEL
    }
    return tuple(sorted(tile for tile in tiles if all(extent in _EXTENTS for extent in tile)))


@cache
def _clusters() -> tuple[tuple[int, int], ...]:
    return tuple(sorted((m, n) for (m, n, _), level in _shapes().SM90_CLUSTER_SIZES.items() if level <= _CLUSTER_LEVEL))
