"""The settings that GPTQ, AWQ and AutoRound share: a width and a group size, which single layers may override."""

import re
from collections.abc import Collection
from itertools import chain

from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.harmless import AUTO_ROUND_ACTIVATIONS, HARMLESS
from cutlass_backend.weights.importers.layer import StoredLayer

_BITS = ("bits", "w_bit", "wbits")
_GROUP_SIZE = ("group_size", "q_group_size", "groupsize")
_TRANSFORMS = ("rotation", "rotation_config", "spinquant_config", "adapter")
_LAYER_FIELDS = {
    *(*_BITS, *_GROUP_SIZE, *_TRANSFORMS, *HARMLESS, *AUTO_ROUND_ACTIVATIONS),
    *("sym", "zero_point", "desc_act", "data_type", "pack_dtype"),
}


class GroupSettings:
    """`fields` are those that the format reads itself. Any other that is unknown is refused."""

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
        """The first file wins. Files often disagree on these, and the tensors settle what they mean."""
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
