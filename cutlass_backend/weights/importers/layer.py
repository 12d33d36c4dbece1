"""One layer of a checkpoint: its stored tensors, and the plain form that every format is unpacked into."""

import warnings
from dataclasses import dataclass
from typing import Protocol

import torch

from cutlass_backend.errors import CutlassBackendWarning, FormatError, UnsupportedError
from cutlass_backend.weights.packed import PackedWeight

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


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


@dataclass(frozen=True)
class StoredLayer:
    """Taking a tensor removes it from `unread`, so that whatever no format understood is found there later."""

    name: str
    name_in_model: str
    module: torch.nn.Linear
    unread: dict[str, torch.Tensor]
    device: torch.device

    @property
    def shape(self) -> tuple[int, int]:
        return self.module.out_features, self.module.in_features

    def peek(self, part: str) -> torch.Tensor | None:
        return self.unread.get(f"{self.name}.{part}")

    def discard(self, part: str) -> None:
        self.unread.pop(f"{self.name}.{part}", None)

    def take(self, part: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> torch.Tensor:
        tensor = self.peek(part)
        if tensor is None:
            raise FormatError(f"{part} is missing")
        if tensor.dtype not in dtypes:
            raise UnsupportedError(f"{part} is stored as {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        # A scale for the whole tensor is saved as [], [1] or [1, 1], and one per channel as [N] or [N, 1].
        if tensor.shape != shape and tensor.squeeze().shape != tuple(size for size in shape if size != 1):
            raise FormatError(f"{part} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        self.discard(part)
        return tensor.reshape(shape).to(self.device)

    def take_per_block(self, part: str, block: tuple[int, int], *dtypes: torch.dtype) -> torch.Tensor:
        return self.take(part, count_blocks(self.shape, block), *dtypes)

    def take_column_groups(self, part: str) -> torch.Tensor | None:
        return None if self.peek(part) is None else self.take(part, self.shape[1:], torch.int32, torch.int64)


class Format(Protocol):
    """Made from a quantisation config, which it refuses if it cannot follow it."""

    markers: tuple[str, ...]  # a layer that has one of these parts is quantised
    activation_parts: tuple[str, ...]  # what quantising activations would use; empty if only weights are quantised

    def read(self, layer: StoredLayer) -> Unpacked: ...


def warn_not_quantized(source: str) -> None:
    """Importers quantise activations only when asked. The public function must call this directly."""
    message = (
        f"cutlass_backend: {source} also quantises activations; here they keep the model's dtype. "
        'With 8-bit weights that are scaled per channel, or FP8 in blocks, activations="int8" or "fp8" quantises them'
    )
    warnings.warn(message, CutlassBackendWarning, stacklevel=3)
