"""Finds the two values that each group of four keeps, a few rows at a time."""

import torch

from cutlass_backend.errors import FormatError, WeightError
from cutlass_backend.runtime import compressed
from cutlass_backend.weights.packing import Extents, row_chunks
from cutlass_backend.weights.sparse import SparseWeight


def check_pattern(dense: torch.Tensor) -> None:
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


def compress(dense: torch.Tensor, prune: bool) -> SparseWeight:
    """Without `prune`, it must have passed `check_pattern`."""
    extents = Extents(*dense.shape)
    parts = extents.allocate(dense.dtype, dense.device)
    for rows in [] if dense.is_meta else row_chunks(*extents):
        chunk = dense[rows]
        values, positions = compressed.compress(chunk, _two_largest(chunk) if prune else chunk != 0)
        parts["values"][rows, : values.shape[1]] = values
        parts["positions"][rows] = positions
    return SparseWeight.from_saved(parts, extents)


def check_positions(name: str, positions: torch.Tensor) -> None:
    """Raises FormatError unless each group's places ascend. What tensor cores do with any others is undefined.

    It checks metadata too, which is the same bytes in another order.
    """
    if not positions.is_meta and any((x & 3 >= x >> 2).any() for x in (positions & 15, positions >> 4)):
        raise FormatError(
            f"the saved weight's part {name!r} is damaged: a group's two places do not ascend. "
            "A whole 2:4 weight in torch.save's old, non-zip format also reads this way, and is not supported"
        )


def _two_largest(dense: torch.Tensor) -> torch.Tensor:
    """Of equal magnitudes the earlier wins. NaN counts as the largest, so pruning never hides one."""
    order = compressed.groups_of_four(dense.abs()).argsort(dim=2, descending=True, stable=True)
    keep = torch.zeros_like(order, dtype=torch.bool).scatter_(2, order[..., :2], True)
    return keep.flatten(1)[:, : dense.shape[1]]
