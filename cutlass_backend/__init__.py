"""CUTLASS GEMM kernels for torch.compile.

Importing this makes `CUTLASS_PLUGIN` a valid entry of Inductor's `max_autotune_gemm_backends`.
It also lets transformers load and save converted models.
It imports neither torch nor transformers, touches no GPU and compiles nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from cutlass_backend.errors import CutlassBackendError, CutlassBackendWarning
from cutlass_backend.spec import Epilogue, GemmSpec, Prologue, WeightFormat

if TYPE_CHECKING:
    from cutlass_backend.eager import linear
    from cutlass_backend.integrations.transformers.config import CutlassConfig as CutlassConfig
    from cutlass_backend.integrations.transformers.dequantize import dequantize_
    from cutlass_backend.integrations.transformers.load import load_quantized
    from cutlass_backend.kernels import Kernel, LeanConfig
    from cutlass_backend.offline import build, candidates, render
    from cutlass_backend.reporting import report
    from cutlass_backend.reproduce import repro
    from cutlass_backend.runtime.single import run
    from cutlass_backend.warmup import warm
    from cutlass_backend.weights.importers.torchao import repack_
    from cutlass_backend.weights.quantize import quantize_
    from cutlass_backend.weights.sparsify import sparsify_

__version__ = "0.1.0"
__all__ = [  # without CutlassConfig, which needs transformers
    "CutlassBackendError",
    "CutlassBackendWarning",
    "Epilogue",
    "GemmSpec",
    "Kernel",
    "LeanConfig",
    "Prologue",
    "WeightFormat",
    "build",
    "candidates",
    "dequantize_",
    "linear",
    "load_quantized",
    "quantize_",
    "render",
    "repack_",
    "report",
    "repro",
    "run",
    "sparsify_",
    "warm",
]

_LAZY = {
    "Kernel": "kernels",
    "LeanConfig": "kernels",
    "build": "offline",
    "candidates": "offline",
    "render": "offline",
    "report": "reporting",
    "repro": "reproduce",
    "run": "runtime.single",
    "linear": "eager",
    "warm": "warmup",
    "quantize_": "weights.quantize",
    "sparsify_": "weights.sparsify",
    "dequantize_": "integrations.transformers.dequantize",
    "repack_": "weights.importers.torchao",
    "load_quantized": "integrations.transformers.load",
    "CutlassConfig": "integrations.transformers.config",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return globals()[name]


wrapt.register_post_import_hook(f"{__name__}.inductor.entry:install", "torch._inductor.compile_fx")
wrapt.register_post_import_hook(f"{__name__}.weights.pickling:allow", "torch.serialization")
wrapt.register_post_import_hook(f"{__name__}.integrations.transformers:install", "transformers.modeling_utils")
