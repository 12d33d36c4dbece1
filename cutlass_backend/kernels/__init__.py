"""The kernels. Each has one file with its config, support rules, search space, cost model and rendering.

"Lean" kernels are our own mainloops over CUTLASS's atoms, which NVRTC builds in seconds. "Stock" kernels are CUTLASS's
own GEMMs, which nvcc builds in up to a minute. To add one, subclass `Config` and list it in `kernel.CONFIG_TYPES`.
"""

from cutlass_backend.kernels.config import Config
from cutlass_backend.kernels.kernel import Kernel, Plan, Range
from cutlass_backend.kernels.sm80.decode import DecodeConfig
from cutlass_backend.kernels.sm80.mma import AmpereConfig
from cutlass_backend.kernels.sm80.stock import StockSm80Config
from cutlass_backend.kernels.sm90.dense import LeanConfig
from cutlass_backend.kernels.sm90.mixed import MixedConfig
from cutlass_backend.kernels.sm90.sparse import SparseConfig
from cutlass_backend.kernels.sm90.stock import StockSm90Config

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
]
