"""compressed-tensors, the format of llm-compressor and vLLM."""

import torch

from cutlass_backend.errors import FormatError
from cutlass_backend.weights.importers.fields import HARMLESS, Fields
from cutlass_backend.weights.importers.layer import (
    SCALE_DTYPES,
    StoredLayer,
    Unpacked,
    count_blocks,
    count_words,
    unpack_words,
)

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ACTIVATION_PARTS = tuple(
    f"{of}_{part}" for of in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")
)
_FIELDS = HARMLESS | {
    *("config_groups", "format", "kv_cache_scheme", "sparsity_config", "transform_config"),
    *("version", "quantization_status", "global_compression_ratio", "attention_input_activations"),
}
_GROUP_FIELDS = {"targets", "format", "weights", "input_activations", "output_activations"}
_WEIGHT_FIELDS = {
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),  # the tensors have dtypes of their own
}


class CompressedTensors:
    """`ignore` is not consulted: the layers that it lists were saved unquantised, and so have no marker."""

    markers: tuple[str, ...] = ("weight_packed", "weight_scale")

    def __init__(self, config: Fields) -> None:
        config.refuse("transform_config")
        config.refuse_unknown(_FIELDS)
        config.child("sparsity_config").choice("format", "dense", default="dense")
        self._groups = config.child("config_groups")
        groups = [self._groups.child(name) for name in self._groups.values]
        for group in groups:
            group.refuse_unknown(_GROUP_FIELDS)
        self._schemes = {
            target: _Scheme(config, group)
            for group in groups
            if "weights" in group
            for target in group.list_of("targets", str)
        }
        activations = any("input_activations" in group or "output_activations" in group for group in groups)
        self.activation_parts = _ACTIVATION_PARTS if activations or "kv_cache_scheme" in config else ()

    def read(self, layer: StoredLayer) -> Unpacked:
        """The most specific target wins: a name, then a pattern, then a class."""
        names, targets = (layer.name, layer.name_in_model), sorted(self._schemes)
        patterns = {target: self._groups.pattern(target[3:]) for target in targets if target.startswith("re:")}
        classes = {kind.__name__ for kind in type(layer.module).__mro__}
        matches = [
            *(target for target in targets if target in names),
            *(target for target, pattern in patterns.items() if any(map(pattern.match, names))),
            *(target for target in targets if target in classes),
        ]
        if not matches:
            raise FormatError("it is quantised, but is not among the targets of any config group")
        return self._schemes[matches[0]].read(layer)


class _Scheme:
    """How one config group stores its weights."""

    def __init__(self, config: Fields, group: Fields) -> None:
        self._packed = (group if "format" in group else config).choice("format", *_LAYOUTS) == "pack-quantized"
        weights = group.child("weights")
        integer = weights.choice("type", *(["int"] if self._packed else ["int", "float"]), default="int") == "int"
        self._dtype = torch.int8 if integer else torch.float8_e4m3fn
        self._bits = weights.choice("num_bits", *([4, 8] if integer else [8]), default=8)
        self._symmetric = weights.get("symmetric", bool, True)
        self._reordered = _is_reordered(weights)
        weights.refuse("dynamic")
        weights.refuse_unknown(_WEIGHT_FIELDS)

        implied = "tensor" if "group_size" not in weights else "group"
        strategy = weights.choice("strategy", "tensor", "channel", "group", "block", default=implied)
        self._height = None if strategy == "tensor" else 1
        self._width = weights.group_size("group_size") if strategy == "group" else None
        if strategy == "block":
            self._height, self._width = weights.block("block_structure")

    def read(self, layer: StoredLayer) -> Unpacked:
        n, k = layer.shape
        block = (self._height or n, self._width or k)
        if self._packed:
            words = layer.take("weight_packed", (n, count_words(k, self._bits)), torch.int32)
            codes = unpack_words(words, self._bits, k)
            if (shape := layer.take("weight_shape", (2,), torch.int32, torch.int64).tolist()) != [n, k]:
                raise FormatError(f"weight_shape says {shape}, but the config implies {[n, k]}")
        else:
            codes = layer.take("weight", layer.shape, self._dtype)
        scales = layer.take_per_block("weight_scale", block, *SCALE_DTYPES)

        column_groups = layer.take_column_groups("weight_g_idx")
        if column_groups is not None and (column_groups == -1).all():  # as it is before calibration
            column_groups = None
        elif column_groups is None and self._reordered:
            raise FormatError("weight_g_idx is missing, and the config has actorder by group")
        return Unpacked(codes, self._bits, block, scales, self._points(layer, block), column_groups=column_groups)

    def _points(self, layer: StoredLayer, block: tuple[int, int]) -> torch.Tensor | None:
        stored = layer.peek("weight_zero_point")
        if stored is None and self._symmetric:
            return None
        if self._packed and stored is not None and stored.dtype == torch.int32:
            rows, columns = count_blocks(layer.shape, block)
            words = layer.take("weight_zero_point", (count_words(rows, self._bits), columns), torch.int32)
            return unpack_words(words.t(), self._bits, rows).t()
        return layer.take_per_block("weight_zero_point", block, self._dtype)


def _is_reordered(weights: Fields) -> bool:
    """With "weight" or "static", the columns were put back in order before they were saved."""
    if isinstance(actorder := weights.values.get("actorder"), bool):
        return actorder
    return weights.choice("actorder", "weight", "static", "group", "dynamic", default="weight") in ("group", "dynamic")
