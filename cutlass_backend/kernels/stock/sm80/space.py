"""The tiles that CUTLASS's own profiler builds for each kind of weight, and the shared memory that they take."""

from dataclasses import replace
from functools import cache

from cutlass_backend.kernels.stock import catalogue
from cutlass_backend.kernels.stock_sm80_config import StockSm80Config
from cutlass_backend.spec import GemmSpec

_NARROWEST_TILE = 64  # that gives each thread of the epilogue eight adjacent columns
_EPILOGUE_PADDING = 8


def configs(spec: GemmSpec, vector: int) -> list[StockSm80Config]:
    if spec.sparse:
        return [replace(config, swap=True) for config in _listed("SparseTensorOp_16832")]
    if spec.weights:
        return _listed("TensorOp_16816_mixed_input_upcast_b")
    if vector == 8:
        return _listed("TensorOp_16816")
    # Each narrow load needs a predicate, and CUTLASS has too few for deeper tiles.
    shallow = [config for config in _listed("TensorOp_16816") if config.tile_k == 32]
    if vector > 1:
        return [replace(config, vector=vector) for config in shallow]
    # Single elements pass through registers, which larger tiles would spill.
    return list(dict.fromkeys(replace(x, vector=1, stages=2) for x in shallow if x.tile_m + x.tile_n <= 192))


@cache
def _listed(kind: str) -> list[StockSm80Config]:
    tiles = dict.fromkeys(
        (*tile.threadblock_shape, tile.stages, *tile.warp_count[:2])
        for operation in catalogue.operations(f"GenerateSM80_{kind}")
        if hasattr(operation, "gemm_kind") and (tile := operation.tile_description).warp_count[2] == 1
    )
    return [StockSm80Config(*tile) for tile in tiles if min(tile[:2]) >= _NARROWEST_TILE]


def stage_bytes(spec: GemmSpec, config: StockSm80Config) -> int:
    """A 2:4 weight has half its values, and two bits of metadata for each."""
    left_bits, right_bits = (9, 16) if spec.sparse else (16, spec.weights.bits if spec.weights else 16)
    return (config.tile_m * left_bits + config.tile_n * right_bits) * config.tile_k // 8


def shared_bytes(spec: GemmSpec, config: StockSm80Config) -> int:
    """At least the kernel's own, which it asserts."""
    accumulators = 2 * 8 * config.warps_m * (config.tile_n + _EPILOGUE_PADDING) * 4
    transpose = config.tile_m * config.tile_n * 2 if config.swap else 16
    return max(config.stages * stage_bytes(spec, config), accumulators + transpose)
