"""Reads torch's own 2:4 tensors, a few columns at a time.

Their `to_dense` takes several layers' worth of indices (CUTLASS) or a K x K identity (cuSPARSELt). For some CUTLASS
tensors it also needs a kernel that Hopper lacks.
"""

from collections.abc import Iterator

import torch
from torch.sparse import SparseSemiStructuredTensor
from torch.sparse._semi_structured_conversions import sparse_semi_structured_to_dense_cutlass

from cutlass_backend.errors import WeightError

_STEPS = 8
_COLUMN_UNIT = 128  # a multiple of what cuSPARSELt needs of a dense operand


def read(weight: SparseSemiStructuredTensor) -> torch.Tensor:
    """The same values as a plain tensor. Raises WeightError."""
    if weight.packed is None:
        raise WeightError("its weight is the transpose of a 2:4 tensor, and so is not 2:4 along K")
    n, k = weight.shape
    dense = torch.empty(n, k, dtype=weight.dtype, device=weight.device)
    first = 0
    for columns in _multiplied(weight) if weight.meta is None else _decoded(weight.packed, weight.meta):
        dense[:, first : first + columns.shape[1]] = columns[:n, : max(k - first, 0)]  # torch may have padded both
        first += columns.shape[1]
    return dense


def _decoded(values: torch.Tensor, meta: torch.Tensor) -> Iterator[torch.Tensor]:
    """Whatever its shape says, CUTLASS's metadata lies in memory as [blocks along K, rows, 2]."""
    rows = values.shape[0]
    blocks = meta.as_strided((meta.numel() // (2 * rows), 2 * rows), (2 * rows, 1))
    step = -(-len(blocks) // _STEPS)
    for kept, places in zip(values.split(step * values.shape[1] // len(blocks), 1), blocks.split(step), strict=True):
        bits = kept.contiguous().view(torch.int16)  # torch moves fp32 as two fp16s, and alters those that spell NaN
        yield sparse_semi_structured_to_dense_cutlass(bits, places.view(rows, -1)).view(values.dtype)


def _multiplied(weight: SparseSemiStructuredTensor) -> Iterator[torch.Tensor]:
    """cuSPARSELt's layout is private. A product by columns of the identity is exact, if the values are finite."""
    n, k = weight.shape
    step = max(min(n, k) // 2 // _COLUMN_UNIT, 1) * _COLUMN_UNIT
    for first in range(0, k, step):
        identity = torch.zeros(k, min(step, k - first), dtype=weight.dtype, device=weight.device)
        identity.diagonal(-first).fill_(1)
        with torch.autocast(weight.device.type, enabled=False):
            columns = torch.mm(weight, identity)
        for (row,) in (~columns.isfinite().all(1)).nonzero()[:1].tolist():
            raise WeightError(f"row {row} of its weight is not finite, so cuSPARSELt cannot give it back exactly")
        yield columns
