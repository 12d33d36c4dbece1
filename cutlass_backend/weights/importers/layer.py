"""One quantised layer of a checkpoint, and what a format must do to read it."""

from dataclasses import dataclass
from typing import Protocol

import torch

from cutlass_backend.errors import FormatError, UnsupportedError
from cutlass_backend.weights.importers.unpacked import Unpacked, count_blocks

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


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
