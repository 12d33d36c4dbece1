"""Frozen, JSON-serialisable descriptions of GEMMs, their sizes and the GPU."""

from cutlass_backend.spec.epilogue import Accumulator, Call, Constant, Epilogue, Input, Store
from cutlass_backend.spec.formats import WeightFormat
from cutlass_backend.spec.gemm import GemmSpec, Gpu, Kind, Operand, Problem, Sparsity
from cutlass_backend.spec.prologue import NormWeight, Prologue
from cutlass_backend.spec.tags import Arch, Broadcast, DType, Family, Layout, SpecialType, WeightType, Zeros

__all__ = [
    "Accumulator",
    "Arch",
    "Broadcast",
    "Call",
    "Constant",
    "DType",
    "Epilogue",
    "Family",
    "GemmSpec",
    "Gpu",
    "Input",
    "Kind",
    "Layout",
    "NormWeight",
    "Operand",
    "Problem",
    "Prologue",
    "Sparsity",
    "SpecialType",
    "Store",
    "WeightFormat",
    "WeightType",
    "Zeros",
]
