"""Notices when a loader that fills a state dict in place has written a weight of another format.

Such a loader, like `torch.distributed.checkpoint.load`, compares only shapes, and runs none of our code. Two formats
can have the same shapes. So a weight owns the memory of the headers in its state dicts, and checks it before each use.
"""

import json

import torch

from cutlass_backend.errors import FormatError


class HeaderStorage:
    """The bytes behind one weight's header tensors."""

    def __init__(self) -> None:
        self._text = b""
        self._buffers: dict[str, bytearray] = {}  # one for each key, or safetensors would drop a shared weight's header

    def tensor(self, key: str, text: str) -> torch.Tensor:
        """The header for `key` of a state dict. Raises FormatError."""
        self.check()
        self._text = text.encode()
        return torch.frombuffer(self._buffers.setdefault(key, bytearray(self._text)), dtype=torch.uint8)

    def check(self) -> None:
        """Raises FormatError if a header was overwritten with that of another format."""
        for key, buffer in self._buffers.items():
            if buffer == self._text:
                continue
            if _format(buffer) != _format(self._text):
                raise FormatError(
                    f"{key!r} is {self._text.decode()}, but was overwritten in place with "
                    f"{buffer.decode(errors='replace')}; convert the model as the checkpoint's was, "
                    "or restore this one with load_state_dict"
                )
            buffer[:] = self._text

    def reset(self) -> None:
        """For a weight whose parts were all just written in its own format."""
        for buffer in self._buffers.values():
            buffer[:] = self._text


def _format(header: bytes | bytearray) -> object:
    """Leaves out the dtype that the weight multiplies in, which no part depends on."""
    try:
        return json.loads(header) | {"dtype": None}
    except (TypeError, ValueError):
        return None
