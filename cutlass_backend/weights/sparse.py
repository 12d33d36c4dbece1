"""The tensor that stands in for a 2:4 layer's weight."""

from __future__ import annotations

import torch
from torch.nn import functional

from cutlass_backend.runtime.compressed import to_dense, to_metadata, to_positions
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.spec.formats import kept_values
from cutlass_backend.weights import header, products, sparse_matmul
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.packing import CODE_PITCH, Extents, Parts
from cutlass_backend.weights.sparse_op import sparse_mm

_ELEMENT_BYTES = 2  # all dtypes hold the metadata of the 16-bit kernels, so that a cast can keep it


class SparseWeight(CompressedWeight):
    """An [N, K] matrix that keeps two of every four values along K. `to_dense()` gives it back exactly."""

    PART_NAMES = ("kept", "metadata")
    CAST_PARTS = ("kept",)
    IS_SPARSE = True

    kept: torch.Tensor  # saved as "values", a name that a method of Tensor has
    metadata: torch.Tensor
    packing: Extents

    @classmethod
    def from_saved(cls, parts: Parts, extents: Extents, transposed: bool = False) -> SparseWeight:
        """From values, and their metadata or positions. Only positions are copied."""
        metadata = to_metadata(parts["positions"], _ELEMENT_BYTES) if "positions" in parts else parts["metadata"]
        return cls({"kept": parts["values"], "metadata": metadata}, extents, parts["values"].dtype, transposed)

    def positions(self) -> torch.Tensor:
        return to_positions(self.metadata, _ELEMENT_BYTES, *self.packing)

    def saved(self) -> tuple[str, Parts]:
        return header.write_sparse(self.packing), {"values": self.kept, "metadata": self.metadata}

    def operands(self, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """`b` and the metadata, for a kernel whose operands are of `dtype`. FP8 has a layout of its own."""
        self.check_headers()
        kept, metadata, width = self.kept, self.metadata, kept_values(self.packing.k)
        if dtype is not None and dtype.itemsize == 1:
            kept = functional.pad(kept, (0, -kept.shape[1] % CODE_PITCH))
            metadata = to_metadata(self.positions(), 1)
        if dtype is not None and dtype != kept.dtype:
            kept = kept.to(dtype)  # before the view that leaves out the padding
        return (kept if kept.shape[1] == width else kept[:, :width]).t(), metadata

    def project(self, rows: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
        b, metadata = self.operands(rows.dtype)
        if products.is_unobserved(rows, b, bias):
            return sparse_matmul.matmul(rows, b, metadata, bias, activation)
        return activate(sparse_mm(rows, b, metadata, bias), activation)

    def expand_parts(self, dtype: torch.dtype) -> torch.Tensor:
        return to_dense(self.packing.k, *self.operands(dtype)).t()

    def describe(self) -> str:
        return f"2:4 {list(self.shape)}" + ", transposed" * self.transposed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SparseWeight(2:4, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"
