"""Weights that other libraries quantised, repacked without changing a value."""

from cutlass_backend.weights.importers.load import load_quantized
from cutlass_backend.weights.importers.torchao import repack_

__all__ = ["load_quantized", "repack_"]
