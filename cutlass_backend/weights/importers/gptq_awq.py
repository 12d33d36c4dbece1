"""GPTQ, AWQ and AutoRound checkpoints, which pack grouped integer codes into 32-bit words."""

import re
from collections.abc import Collection
from itertools import chain

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights.importers import fields
from cutlass_backend.weights.importers.fields import AUTO_ROUND_ACTIVATIONS, HARMLESS, Fields
from cutlass_backend.weights.importers.layer import (
    SCALE_DTYPES,
    StoredLayer,
    Unpacked,
    count_blocks,
    count_words,
    unpack_words,
)

_BITS = ("bits", "w_bit", "wbits")
_GROUP_SIZE = ("group_size", "q_group_size", "groupsize")
_TRANSFORMS = ("rotation", "rotation_config", "spinquant_config", "adapter")
_LAYER_FIELDS = {
    *(*_BITS, *_GROUP_SIZE, *_TRANSFORMS, *HARMLESS, *AUTO_ROUND_ACTIVATIONS),
    *("sym", "zero_point", "desc_act", "data_type", "pack_dtype"),
}
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_GPTQ_FORMAT = ("checkpoint_format", "format")
_AWQ_FORMAT = ("version", "format", "checkpoint_format")
_SIGN_BITS = -0x77777778  # 0x88888888 as int32; flipping them turns two's complement nibbles into value + 8
_AUTO_ROUND_LAYOUTS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class GroupSettings:
    """The settings that these formats share. `fields` are those that one reads itself; unknown ones are refused."""

    def __init__(self, config: Fields, fields: Collection[str]) -> None:
        _check(config, {*fields, "method", "dynamic", "extra_config", "activation"})
        self._config = config
        # GPTQModel's `dynamic` has patterns, and the layers that "-:" matches were saved unquantised.
        dynamic = config.child("dynamic")
        self._by_pattern = [
            (dynamic.pattern(rule.removeprefix("+:")).match, dynamic.child(rule))
            for rule in dynamic.values
            if not rule.startswith("-:")
        ]
        # AutoRound's `extra_config` has names, and patterns that may match anywhere in a name.
        extra = config.child("extra_config")
        self._by_name = {rule: extra.child(rule) for rule in extra.values}
        patterns = [rule for rule in extra.values if not re.fullmatch(r"[\w.]+", rule)]
        self._by_pattern += [(extra.pattern(rule).search, extra.child(rule)) for rule in patterns]

        everywhere = [config, *self._by_name.values()]
        quantized = "activation" in config or any(fields.get("act_bits", int, 16) < 16 for fields in everywhere)
        self.activation_parts = ("input_scale",) if quantized else ()

    def bits(self, layer: StoredLayer, *supported: int) -> int:
        fields = self._holder(layer, *_BITS)
        return fields.choice(fields.spelling(*_BITS), *supported)

    def block(self, layer: StoredLayer) -> tuple[int, int]:
        fields = self._holder(layer, *_GROUP_SIZE)
        return 1, fields.group_size(fields.spelling(*_GROUP_SIZE)) or layer.shape[1]

    def flag(self, layer: StoredLayer, name: str, default: bool) -> bool:
        """A flag from the first file that has it. Files often disagree on these, and the tensors settle it."""
        fields = self._holder(layer, name)
        return Fields(fields.values, fields.place).get(name, bool, default)

    def _holder(self, layer: StoredLayer, *names: str) -> Fields:
        """The layer's override if that has one of the fields, or else the whole config."""
        known_as = (layer.name, layer.name_in_model)
        by_name = (self._by_name[name] for name in known_as if name in self._by_name)
        by_pattern = (fields for matches, fields in self._by_pattern if any(map(matches, known_as)))
        override = next(chain(by_name, by_pattern), None)
        if override is None:
            return self._config
        _check(override)
        return override if any(name in override for name in names) else self._config


def _check(config: Fields, fields: Collection[str] = ()) -> None:
    config.refuse(*_TRANSFORMS)
    config.refuse_unknown({*_LAYER_FIELDS, *fields})
    config.choice("data_type", "int", "int_sym", "int_asym", default="int")
    config.choice("pack_dtype", "int32", "torch.int32", default="int32")


class Gptq:
    markers: tuple[str, ...] = ("qweight",)

    def __init__(self, settings: GroupSettings, layout: str) -> None:
        self._settings, self._layout = settings, layout
        self.activation_parts: tuple[str, ...] = settings.activation_parts

    @classmethod
    def from_config(cls, config: Fields) -> "Gptq":
        config.refuse("is_marlin_format")
        layout = config.choice(config.spelling(*_GPTQ_FORMAT), "gptq", "gptq_v2", default="gptq")
        config.choice("version", layout, "gemm", default=layout)  # AWQ's name for the layout, which some copy
        return cls(GroupSettings(config, (*_GPTQ_FORMAT, "version", "is_marlin_format")), layout)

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


class Awq:
    markers: tuple[str, ...] = ("qweight",)

    def __init__(self, settings: GroupSettings, pack_method: str | None = None) -> None:
        """Only Quark names a `pack_method`."""
        self._settings, self._pack_method = settings, pack_method
        self.activation_parts: tuple[str, ...] = settings.activation_parts

    @classmethod
    def from_config(cls, config: Fields) -> "Awq":
        config.choice(config.spelling(*_AWQ_FORMAT), "gemm", default="gemm")
        if config.values.get("backend") == "llm-awq":  # the one backend that implies a layout of its own
            config.choice("backend", "autoawq")
        return cls(GroupSettings(config, (*_AWQ_FORMAT, *fields.QUARK_FIELDS)), fields.quark_pack_method(config))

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


def auto_round(config: Fields) -> Awq | Gptq:
    layout = _AUTO_ROUND_LAYOUTS[config.choice("packing_format", *_AUTO_ROUND_LAYOUTS)]
    settings = GroupSettings(config, ["packing_format"])
    return Awq(settings) if layout == "awq" else Gptq(settings, layout)
