"""The kernels: their configs, what each supports, their cost models and their source."""

from cutlass_backend.kernels.ampere_config import AmpereConfig
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.kernel import Config, Kernel
from cutlass_backend.kernels.mixed_config import MixedConfig
from cutlass_backend.kernels.plan import Plan, Range
from cutlass_backend.kernels.sparse_config import SparseConfig
from cutlass_backend.kernels.stock_sm80_config import StockSm80Config
from cutlass_backend.kernels.stock_sm90_config import StockSm90Config
from cutlass_backend.kernels.typed_config import TypedConfig

__all__ = [
    "AmpereConfig",
    "Config",
    "DecodeConfig",
    "Kernel",
    "LeanConfig",
    "MixedConfig",
    "Plan",
    "Range",
    "SparseConfig",
    "StockSm80Config",
    "StockSm90Config",
    "TypedConfig",
]
