"""AWQ's GEMM layout, as AutoAWQ, GPTQModel and AMD Quark save it."""

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights.importers import quark
from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.grouped import GroupSettings
from cutlass_backend.weights.importers.layer import SCALE_DTYPES, StoredLayer
from cutlass_backend.weights.importers.unpacked import Unpacked, count_blocks, count_words, unpack_words

_LAYOUT = ("version", "format", "checkpoint_format")
_SIGN_BITS = -0x77777778  # 0x88888888 as int32; flipping them turns two's complement nibbles into value + 8


class Awq:
    markers: tuple[str, ...] = ("qweight",)

    def __init__(self, settings: GroupSettings, pack_method: str | None = None) -> None:
        """Only Quark names a `pack_method`."""
        self._settings, self._pack_method = settings, pack_method
        self.activation_parts: tuple[str, ...] = settings.activation_parts

    @classmethod
    def from_config(cls, config: Fields) -> "Awq":
        config.choice(config.spelling(*_LAYOUT), "gemm", default="gemm")
        if config.values.get("backend") == "llm-awq":  # the one backend that implies a layout of its own
            config.choice("backend", "autoawq")
        return cls(GroupSettings(config, (*_LAYOUT, *quark.FIELDS)), quark.pack_method(config))

    def read(self, layer: StoredLayer) -> Unpacked:
        n, k = layer.shape
        bits, block = self._settings.bits(layer, 4), self._settings.block(layer)
        groups, width = count_blocks(layer.shape, block)[1], count_words(n, bits)
        words = layer.take("qweight", (k, width), torch.int32)
        symmetric = not self._settings.flag(layer, "zero_point", True)
        if not symmetric or layer.peek("qzeros") is not None:
            zeros = layer.take("qzeros", (groups, width), torch.int32)
        elif self._pack_method:
            zeros = words.new_zeros(groups, width)
        else:
            raise FormatError("qzeros is missing, and zero_point: false does not tell whether the codes are signed")
        if symmetric and self._is_signed(zeros):
            words, zeros = words ^ _SIGN_BITS, zeros ^ _SIGN_BITS
        scales = layer.take("scales", (groups, n), *SCALE_DTYPES)
        return Unpacked(self._unpack(words)[:n], bits, block, scales.t(), self._unpack(zeros)[:n])

    def _is_signed(self, zeros: torch.Tensor) -> bool:
        """`zero_point: false` has two meanings: Quark's signed codes around 0, and the others' unsigned around 8."""
        return bool(zeros.ne(_SIGN_BITS).any() if self._pack_method else zeros.eq(0).all())

    def _unpack(self, words: torch.Tensor) -> torch.Tensor:
        """A word holds eight output channels: in order, or the even ones in its low half and the odd in its high."""
        codes = unpack_words(words, 4, 8 * words.shape[1])
        if self._pack_method == "order":
            return codes.t()
        halves: torch.Tensor = codes.unflatten(1, (-1, 2, 4))
        return halves.permute(1, 3, 2, 0).flatten(0, 2)
