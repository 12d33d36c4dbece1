"""Frozen, JSON-serialisable descriptions of ops, problems and kernels."""

from cutlass_backend.spec.ampere_config import AmpereConfig
from cutlass_backend.spec.config import LeanConfig
from cutlass_backend.spec.decode_config import DecodeConfig
from cutlass_backend.spec.epilogue import Accumulator, Call, Constant, Epilogue, Input, Store
from cutlass_backend.spec.gemm import GemmSpec, Gpu, Problem
from cutlass_backend.spec.kernel import Config, Kernel
from cutlass_backend.spec.mixed_config import MixedConfig
from cutlass_backend.spec.plan import Plan, Range
from cutlass_backend.spec.sparse_config import SparseConfig
from cutlass_backend.spec.stock_sm80_config import StockSm80Config
from cutlass_backend.spec.stock_sm90_config import StockSm90Config
from cutlass_backend.spec.tags import Arch, Broadcast, DType, Family, Layout, SpecialType, WeightType, Zeros
from cutlass_backend.spec.typed_config import TypedConfig
from cutlass_backend.spec.weights import WeightFormat

__all__ = [
    "Accumulator",
    "AmpereConfig",
    "Arch",
    "Broadcast",
    "Call",
    "Config",
    "Constant",
    "DType",
    "DecodeConfig",
    "Epilogue",
    "Family",
    "GemmSpec",
    "Gpu",
    "Input",
    "Kernel",
    "Layout",
    "LeanConfig",
    "MixedConfig",
    "Plan",
    "Problem",
    "Range",
    "SparseConfig",
    "SpecialType",
    "StockSm80Config",
    "StockSm90Config",
    "Store",
    "TypedConfig",
    "WeightFormat",
    "WeightType",
    "Zeros",
]
