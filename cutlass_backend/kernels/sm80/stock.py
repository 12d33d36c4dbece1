"""CUTLASS 2.x GEMMs for sm80 to sm89, with the tiles that CUTLASS's own profiler builds.

The cost model uses the published rates of an A100. Nothing in it is fitted to timings.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, gcd
from typing import Any

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit.build import NvccSources
from cutlass_backend.kernels import stock
from cutlass_backend.kernels.config import Config, bottleneck
from cutlass_backend.spec import Arch, DType, Family, GemmSpec, Gpu, Layout, Problem, WeightType
from cutlass_backend.spec.formats import SEMI_STRUCTURED_CHANNELS
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_CUDA_VERSION = "12.8"  # for `cutlass_library`'s generator; any that is new enough for every kernel
_MIN_TILE = 64  # the narrowest that gives each thread of the epilogue eight adjacent columns
_MIN_SPARSE_TILE_K = 64
_EPILOGUE_PADDING = 8

_FMAS, _SHARED_BYTES, _L2_BYTES = 1.44e6, 1.8e5, 4.5e4  # for one SM, per microsecond
_LAUNCH_US, _LOAD_US, _EPILOGUE_US, _STREAM_K_FIXUP_US = 2.5, 0.8, 1.0, 3.0


@dataclass(frozen=True)
class StockSm80Config(Config):
    tile_k: int
    stages: int
    warps_m: int
    warps_n: int
    vector: int = 8  # activations in one load; the contiguous extents must be multiples of it
    swap: bool = False  # which a sparse weight needs

    FAMILY = Family.STOCK
    ARCHS = (Arch.SM80,)
    JSON_KEY = "stock_sm80"
    NAME_FORMAT = ("stock_{tile_m}x{tile_n}x{tile_k}_s{stages}_w{warps_m}x{warps_n}", "v{vector}", "swap")

    def why_invalid(self) -> str | None:
        if self.vector not in (1, 2, 4, 8):
            return "vector must be 1, 2, 4 or 8"
        if (self.vector == 1) != (self.stages == 2) or self.stages < 2:
            return "cp.async needs three stages or more, and a vector of 1, which it cannot copy, needs two"
        return None

    def stage_bytes(self, spec: GemmSpec) -> int:
        """A 2:4 weight has half its values, and two bits of metadata for each."""
        left_bits, right_bits = (9, 16) if spec.sparse else (16, spec.weights.bits if spec.weights else 16)
        return (self.tile_m * left_bits + self.tile_n * right_bits) * self.tile_k // 8

    def shared_bytes(self, spec: GemmSpec) -> int:
        """A bound on the kernel's shared memory, which it asserts."""
        accumulators = 2 * 8 * self.warps_m * (self.tile_n + _EPILOGUE_PADDING) * 4
        transpose = self.tile_m * self.tile_n * 2 if self.swap else 16
        return max(self.stages * self.stage_bytes(spec), accumulators + transpose)

    # Support

    @classmethod
    def check_spec(cls, spec: GemmSpec, arch: Arch) -> None:
        stock.check_features(spec)
        if spec.dtype not in (DType.BF16, DType.FP16):
            raise UnsupportedError(f"the operands are {spec.dtype}; our kernels take bf16 or fp16")
        if spec.operands:
            raise UnsupportedError("there are no sm80 kernels for 8-bit operands")
        if spec.sparse and not spec.semi_structured:
            raise UnsupportedError(
                "on sm80, stock kernels read a 2:4 weight only in torch's layout; set semi_structured"
            )
        if spec.weights and spec.b.dtype is not WeightType.INT8:
            raise UnsupportedError(f"CUTLASS 2.x has no kernel for {spec.b.dtype} weights; the lean family has")
        stock.check_scales(spec)
        if spec.is_compressed and not (spec.a_is_k_major and spec.b_is_k_major and spec.alignment == ALIGNMENT_BYTES):
            raise UnsupportedError("with a compressed weight, both operands must be contiguous along K, and aligned")

    @classmethod
    def check_problem(cls, spec: GemmSpec, problem: Problem) -> None:
        if spec.weights and problem.k % ALIGNMENT_BYTES:
            raise UnsupportedError(f"the stock int8 kernel needs a K that is a multiple of {ALIGNMENT_BYTES}")
        if spec.sparse and (problem.n % SEMI_STRUCTURED_CHANNELS or problem.k % _MIN_SPARSE_TILE_K):
            units = f"{SEMI_STRUCTURED_CHANNELS} and {_MIN_SPARSE_TILE_K}"
            raise UnsupportedError(f"torch's sparse layout needs N and K to be multiples of {units}")

    def why_unsupported(self, spec: GemmSpec) -> str | None:
        if self.vector * spec.dtype.bytes > spec.alignment:
            return f"its loads are wider than the operands' alignment of {spec.alignment} bytes"
        if self not in self._listed_configs(spec, self.vector):
            return "CUTLASS does not list this tile for this kind of weight and width of load; see `candidates`"
        return None

    def can_run(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> bool:
        k_unit = self.tile_k if spec.sparse else ALIGNMENT_BYTES if spec.weights else 1
        fits = self.shared_bytes(spec) <= gpu.shared_bytes
        return fits and problem.k % k_unit == 0 and self.vector <= _widest_vector(spec, problem)

    # Search

    @classmethod
    def search_space(cls, spec: GemmSpec, problem: Problem, gpu: Gpu) -> Iterable["StockSm80Config"]:
        return (x for x in cls._listed_configs(spec, _widest_vector(spec, problem)) if x.can_run(spec, problem, gpu))

    @classmethod
    def _listed_configs(cls, spec: GemmSpec, vector: int) -> list["StockSm80Config"]:
        if spec.sparse:
            return [replace(config, swap=True) for config in cls._generated("SparseTensorOp_16832")]
        if spec.weights:
            return cls._generated("TensorOp_16816_mixed_input_upcast_b")
        if vector == 8:
            return cls._generated("TensorOp_16816")
        # Each narrow load needs a predicate, and CUTLASS has too few for deeper tiles.
        shallow = [config for config in cls._generated("TensorOp_16816") if config.tile_k == 32]
        if vector > 1:
            return [replace(config, vector=vector) for config in shallow]
        # Single elements pass through registers, which larger tiles would spill.
        return list(dict.fromkeys(replace(x, vector=1, stages=2) for x in shallow if x.tile_m + x.tile_n <= 192))

    @classmethod
    @cache
    def _generated(cls, generator: str) -> list["StockSm80Config"]:
        """The tiles that one function of `cutlass_library.generator` would have CUTLASS's profiler build."""
        getattr(stock.cutlass_library("generator"), f"GenerateSM80_{generator}")(manifest := _Manifest(), _CUDA_VERSION)
        tiles = dict.fromkeys(
            (*tile.threadblock_shape, tile.stages, *tile.warp_count[:2])
            for operation in manifest
            if hasattr(operation, "gemm_kind") and (tile := operation.tile_description).warp_count[2] == 1
        )
        return [cls(*tile) for tile in tiles if min(tile[:2]) >= _MIN_TILE]

    def similarity_penalty(self, spec: GemmSpec, chosen: "StockSm80Config") -> float:
        return 1.15 if self.output_tile == chosen.output_tile else 1

    def estimate_us(self, spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
        (m, n, k, _), (tile_m, tile_n) = problem, self.output_tile
        tiles, k_tiles = ceil(m / tile_m) * ceil(n / tile_n), ceil(k / self.tile_k)
        waves = ceil(tiles / gpu.sms)

        stage = self.stage_bytes(spec)
        resident = max(1, min(2, gpu.shared_bytes // self.shared_bytes(spec), waves))
        fragments = 2 * self.tile_k * (self.tile_m * self.warps_n + self.tile_n * self.warps_m)
        k_tile_us = bottleneck(
            4,
            tile_m * tile_n * self.tile_k / _FMAS / (1 + spec.sparse),
            (stage + fragments) / _SHARED_BYTES,
            stage / _L2_BYTES,
            _LOAD_US / (self.stages - 1) / resident,
        )
        busy = waves * (k_tiles * k_tile_us + _EPILOGUE_US / resident)
        if not spec.sparse:
            busy = min(busy, busy * tiles / gpu.sms / waves + _STREAM_K_FIXUP_US)

        weight_bytes = n * spec.b_rows(k) * (1 if spec.weights else 2)
        return _LAUNCH_US + bottleneck(4, busy, (weight_bytes + 2 * m * (n + k)) / gpu.peak_bytes_per_us)

    def render(self, spec: GemmSpec, arch: Arch, name: str) -> NvccSources:
        layouts = {x: stock.cpp_name("LayoutType", f"{x.value.title()}Major") for x in Layout}
        return stock.render(self, spec, arch, name, shared_bytes=self.shared_bytes(spec), layouts=layouts)


class _Manifest(list[Any]):
    """Collects what a generator appends. With a filter set, generators list every tile and not only the largest."""

    kernel_filter = "*"


def _widest_vector(spec: GemmSpec, problem: Problem) -> int:
    """A load must not cross the end of a row or column."""
    m, n, k, _ = problem
    return gcd(spec.alignment // spec.dtype.bytes, k if spec.a_is_k_major else m, k if spec.b_is_k_major else n)
