"""`cutlass_backend.sparsify_`, which compresses weights to two of every four values."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.sparse import SparseSemiStructuredTensor
from torch.sparse._semi_structured_conversions import sparse_semi_structured_to_dense_cutlass

from cutlass_backend.errors import WeightError, require_type
from cutlass_backend.runtime import compressed
from cutlass_backend.weights import convert
from cutlass_backend.weights.convert import Report, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.formats import Sparse, row_chunks
from cutlass_backend.weights.packed import PackedWeight

_STEPS = 8
_COLUMN_UNIT = 128  # a multiple of what cuSPARSELt needs of a dense operand


def sparsify_(model: nn.Module, prune: bool = False, filter_fn: convert.Filter | None = None) -> Report:
    """Compresses the weight of every `nn.Linear` under `model` to two of every four values along K, in place.

    Weights are dense ones that already have that pattern, or torch's `SparseSemiStructuredTensor`s, and keep their
    values. With `prune=True` any weight will do, and each group keeps its two of largest magnitude.
    `filter_fn(layer, name)` says whether to convert a linear layer.
    Every layer is checked first, so a WeightError leaves the model unchanged.
    """
    names = convert.layers_to_round(model, filter_fn)
    require_type("prune", prune, bool)

    def check(_name: str, layer: nn.Module) -> None:
        weight = _dense_weight(layer)
        if not prune:
            _check_pattern(weight)

    def pack(_name: str, layer: nn.Module) -> PackedWeight:
        return compress(_dense_weight(layer), prune)

    report = replace_weights(model, names, pack, check)
    warn_if_mostly_skipped(report)
    return report


def _dense_weight(layer: nn.Module) -> torch.Tensor:
    weight: torch.Tensor | None = layer._parameters.get("weight")
    if isinstance(weight, SparseSemiStructuredTensor):
        convert.check_matrix(weight)
        return _read_semi_structured(weight)
    return convert.plain_weight(layer, for_sparsity=True).detach()


def _check_pattern(dense: torch.Tensor) -> None:
    """Raises WeightError if a group has more than two non-zeros."""
    if dense.is_meta:
        return
    for rows in row_chunks(*dense.shape):
        counts = compressed.groups_of_four(dense[rows] != 0).sum(2, dtype=torch.int8)
        for row, group in (counts > 2).nonzero()[:1].tolist():
            raise WeightError(
                f"its weight is not 2:4: row {rows.start + row} has {int(counts[row, group])} non-zeros in the group "
                f"of four from column {4 * group}; pass prune=True to keep the two largest, "
                "or leave it out with filter_fn"
            )


def compress(dense: torch.Tensor, prune: bool) -> PackedWeight:
    """A 2:4 weight from a dense one. Without `prune`, that must have passed `_check_pattern`."""
    packing = Sparse(*dense.shape)
    parts = packing.allocate(dense.dtype, dense.device)
    for rows in [] if dense.is_meta else row_chunks(*dense.shape):
        chunk = dense[rows]
        values, positions = compressed.compress(chunk, _two_largest(chunk) if prune else chunk != 0)
        parts["values"][rows, : values.shape[1]] = values
        parts["positions"][rows] = positions
    return PackedWeight(packing.from_saved(parts), packing, dense.dtype)


def _two_largest(dense: torch.Tensor) -> torch.Tensor:
    """A mask of each group's two largest magnitudes. The earlier of equals wins, and NaN counts as largest."""
    order = compressed.groups_of_four(dense.abs()).argsort(dim=2, descending=True, stable=True)
    keep = torch.zeros_like(order, dtype=torch.bool).scatter_(2, order[..., :2], True)
    return keep.flatten(1)[:, : dense.shape[1]]


def _read_semi_structured(weight: SparseSemiStructuredTensor) -> torch.Tensor:
    """The same values as a plain tensor, read a few columns at a time. Raises WeightError.

    Torch's `to_dense` takes several layers' worth of indices (CUTLASS) or a K x K identity (cuSPARSELt). For some
    CUTLASS tensors it also needs a kernel that Hopper lacks.
    """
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
