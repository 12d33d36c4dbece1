"""GPTQ, as AutoGPTQ and GPTQModel save it."""

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.layer import SCALE_DTYPES, StoredLayer
from cutlass_backend.weights.importers.unpacked import Unpacked, count_blocks, count_words, unpack_words

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq:
    markers: tuple[str, ...] = ("qweight",)
    activation_parts: tuple[str, ...] = ()

    def __init__(self, config: Fields) -> None:
        config.refuse("is_marlin_format", "rotation", "adapter")
        layout = config.choice(config.spelling("checkpoint_format", "format"), "gptq", "gptq_v2", default="gptq")
        self._stores_zero_minus_one = layout == "gptq"
        self._config = config
        dynamic = config.child("dynamic")
        self._overrides = [
            (dynamic.pattern(rule.removeprefix("+:")), dynamic.child(rule))
            for rule in dynamic.values
            if not rule.startswith("-:")  # such layers were saved unquantised
        ]

    def read(self, layer: StoredLayer) -> Unpacked:
        override = next((fields.values for pattern, fields in self._overrides if pattern.match(layer.name)), {})
        config = Fields(self._config.values | override, self._config.place)
        n, k = layer.shape
        bits = config.choice("bits", 4, 8)
        block = (1, config.group_size("group_size") or k)
        groups = count_blocks(layer.shape, block)[1]

        words = layer.take("qweight", (count_words(k, bits), n), torch.int32)
        scales = layer.take("scales", (groups, n), *SCALE_DTYPES)
        zeros = layer.take("qzeros", (groups, count_words(n, bits)), torch.int32)
        if self._stores_zero_minus_one:
            # Whole words, not fields: GPTQModel subtracts that way, so a zero point of 0 borrows from its neighbour.
            zeros = zeros + _ONE_IN_EACH_FIELD[bits]
        column_groups = layer.take_column_groups("g_idx")
        if column_groups is None and groups > 1 and config.get("desc_act", bool, False):
            raise FormatError("g_idx is missing, and the config says desc_act")

        # AutoGPTQ used to give every layer a bias, of zeros if it had none.
        if layer.module.bias is None and (bias := layer.peek("bias")) is not None and not bias.any():
            layer.discard("bias")
        codes, points = unpack_words(words.t(), bits, k), unpack_words(zeros, bits, n).t()
        return Unpacked(codes, bits, block, scales.t(), points, column_groups=column_groups)
