"""GPTQ, as AutoGPTQ and GPTQModel save it."""

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.grouped import GroupSettings
from cutlass_backend.weights.importers.layer import SCALE_DTYPES, StoredLayer
from cutlass_backend.weights.importers.unpacked import Unpacked, count_blocks, count_words, unpack_words

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_LAYOUT = ("checkpoint_format", "format")


class Gptq:
    markers: tuple[str, ...] = ("qweight",)

    def __init__(self, settings: GroupSettings, layout: str) -> None:
        self._settings, self._layout = settings, layout
        self.activation_parts: tuple[str, ...] = settings.activation_parts

    @classmethod
    def from_config(cls, config: Fields) -> "Gptq":
        config.refuse("is_marlin_format")
        layout = config.choice(config.spelling(*_LAYOUT), "gptq", "gptq_v2", default="gptq")
        config.choice("version", layout, "gemm", default=layout)  # AWQ's name for the layout, which some copy
        return cls(GroupSettings(config, (*_LAYOUT, "version", "is_marlin_format")), layout)

    def read(self, layer: StoredLayer) -> Unpacked:
        n, k = layer.shape
        bits, block = self._settings.bits(layer, 4, 8), self._settings.block(layer)
        groups = count_blocks(layer.shape, block)[1]

        words = layer.take("qweight", (count_words(k, bits), n), torch.int32)
        scales = layer.take("scales", (groups, n), *SCALE_DTYPES)
        points = self._points(layer, bits, groups)
        column_groups = layer.take_column_groups("g_idx")
        if column_groups is None and groups > 1 and self._settings.flag(layer, "desc_act", False):
            raise FormatError("g_idx is missing, and the config says desc_act")

        # AutoGPTQ used to give every layer a bias, of zeros if it had none.
        if layer.module.bias is None and (bias := layer.peek("bias")) is not None and not bias.any():
            layer.discard("bias")
        return Unpacked(unpack_words(words.t(), bits, k), bits, block, scales.t(), points, column_groups=column_groups)

    def _points(self, layer: StoredLayer, bits: int, groups: int) -> torch.Tensor:
        """The `gptq` layout stores each zero point minus one, and `gptq_v2` stores it as it is."""
        n = layer.shape[0]
        zeros = layer.take("qzeros", (groups, count_words(n, bits)), torch.int32)
        if self._layout == "gptq":
            # Whole words, not fields: GPTQModel subtracts that way, so a zero point of 0 borrows from its neighbour.
            zeros = zeros + _ONE_IN_EACH_FIELD[bits]
        points = unpack_words(zeros, bits, n).t()
        other, off_by = ("gptq_v2", 1) if self._layout == "gptq" else ("gptq", -1)
        if self._settings.flag(layer, "sym", False) and (points == off_by).all():
            raise FormatError(
                f"the config says sym with checkpoint_format {self._layout!r}, but qzeros is stored as in {other!r}"
            )
        return points
