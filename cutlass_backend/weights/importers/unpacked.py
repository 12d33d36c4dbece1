"""What every format is unpacked into, and the steps that the formats share."""

from dataclasses import dataclass

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights.packed import PackedWeight


@dataclass(frozen=True)
class Unpacked:
    """Signed codes [N, K], with one scale, and perhaps a point or an offset, for each `block` of rows and columns."""

    codes: torch.Tensor
    bits: int
    block: tuple[int, int]
    scales: torch.Tensor
    points: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    column_groups: torch.Tensor | None = None  # `g_idx`, where a group's columns need not be adjacent

    def pack(self, dtype: torch.dtype) -> PackedWeight:
        """Scales keep their own dtype. Points that are all zero are dropped, as symmetric formats store them too."""
        order = self._order()
        points = None if self.points is None else self._per_row(self.points.float())
        return PackedWeight.from_codes(
            self.codes if order is None else self.codes[:, order],
            self._per_row(self.scales),
            dtype=dtype,
            bits=self.bits,
            group_size=self.block[1],
            points=points if points is not None and points.any() else None,
            offsets=None if self.offsets is None else self._per_row(self.offsets),
            order=order,
        )

    def _per_row(self, per_block: torch.Tensor) -> torch.Tensor:
        return per_block[torch.arange(len(self.codes), device=per_block.device) // self.block[0]]

    def _order(self) -> torch.Tensor | None:
        """Sorting the columns by group makes each group contiguous."""
        if self.column_groups is None:
            return None
        groups, order = self.column_groups.long().sort(stable=True)
        identity = torch.arange(len(order), device=order.device)
        if not torch.equal(groups, identity // self.block[1]):
            raise FormatError(f"g_idx does not divide the columns into groups of {self.block[1]}")
        return None if torch.equal(order, identity) else order


def count_blocks(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def count_words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack_words(words: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    """Signed int8 codes, from rows of integers that hold them unsigned, lowest bits first."""
    fields = words.contiguous().flatten().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], 1)
    return fields.view(len(words), -1)[:, :columns].sub(1 << bits - 1).view(torch.int8)
