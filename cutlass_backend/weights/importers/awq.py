"""AWQ's GEMM layout, as AutoAWQ saves it."""

import torch

from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.layer import SCALE_DTYPES, StoredLayer
from cutlass_backend.weights.importers.unpacked import Unpacked, count_blocks, count_words, unpack_words


class Awq:
    markers: tuple[str, ...] = ("qweight",)
    activation_parts: tuple[str, ...] = ()

    def __init__(self, config: Fields) -> None:
        for name in ("version", "format", "checkpoint_format"):
            config.choice(name, "gemm", default="gemm")
        if config.values.get("backend") == "llm-awq":  # the one backend that implies a layout of its own
            config.choice("backend", "autoawq")
        config.refuse("rotation", "adapter")
        config.choice(config.spelling("bits", "w_bit"), 4)
        self._group_size = config.group_size(config.spelling("group_size", "q_group_size"))

    def read(self, layer: StoredLayer) -> Unpacked:
        n, k = layer.shape
        block = (1, self._group_size or k)
        groups = count_blocks(layer.shape, block)[1]
        codes = _unpack_channels(layer.take("qweight", (k, count_words(n, 4)), torch.int32))
        points = _unpack_channels(layer.take("qzeros", (groups, count_words(n, 4)), torch.int32))
        return Unpacked(codes[:n], 4, block, layer.take("scales", (groups, n), *SCALE_DTYPES).t(), points[:n])


def _unpack_channels(words: torch.Tensor) -> torch.Tensor:
    """A word holds eight output channels: the even ones in its low half, and the odd ones in its high half."""
    halves: torch.Tensor = unpack_words(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4))
    return halves.permute(1, 3, 2, 0).flatten(0, 2)
