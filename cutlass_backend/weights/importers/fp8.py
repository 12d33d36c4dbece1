"""e4m3 weights with a scale for each block, channel or tensor: `quant_method` fp8, fbgemm_fp8 and modelopt."""

import torch

from cutlass_backend.weights.importers import fields
from cutlass_backend.weights.importers.fields import AUTO_ROUND_ACTIVATIONS, HARMLESS, Fields
from cutlass_backend.weights.importers.layer import SCALE_DTYPES, StoredLayer, Unpacked

_E4M3 = ("e4m3", "fp8", "fp8_e4m3", "float8_e4m3fn")
# The values of each field that describe what `read` does. The first is the default.
_VALUES = {
    "activation_scheme": ("dynamic", "static", "tensor", "none"),
    "scale_fmt": ("float", "float32", "ue8m0"),
    "quant_scheme": ("tensor", "channel", "block"),
    "data_type": ("fp", *_E4M3),
    **dict.fromkeys(("fmt", "format", "expert_dtype", "store_dtype"), _E4M3),
}
_FP8_FIELDS = {
    *(*_VALUES, *fields.QUARK_FIELDS, *HARMLESS, *AUTO_ROUND_ACTIVATIONS),
    *("weight_block_size", "bits", "is_checkpoint_fp8_serialized"),
    *("group_size", "sym", "weight_per_tensor", "act_per_tensor"),  # the shapes of the scales say the same
}
# ModelOpt derives `config_groups` from `quant_algo`.
_MODELOPT_FIELDS = HARMLESS | {"quant_algo", "quantization", "config_groups", "group_size"}


class Fp8:
    # Despite its name, `weight_scale_inv` multiplies the codes too.
    markers: tuple[str, ...] = ("weight_scale_inv", "weight_scale")
    activation_parts: tuple[str, ...] = (
        *("activation_scale", "input_scale", "input_scale_ub", "output_scale"),
        *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    )

    def __init__(self, block: tuple[int, int] | None = None) -> None:
        """Without a block, a layer has one scale or one per channel."""
        self._block = block

    @classmethod
    def from_config(cls, config: Fields) -> "Fp8":
        config.refuse("weight_scale_semantics")  # GPTQModel's variant has the same tensors, but divides by the scales
        config.refuse_unknown(_FP8_FIELDS)
        for name, values in _VALUES.items():
            config.choice(name, *values, default=values[0])
        config.choice("bits", 8, default=8)
        fields.quark_pack_method(config)
        return cls(config.block("weight_block_size") if "weight_block_size" in config else None)

    @classmethod
    def from_fbgemm(cls, config: Fields) -> "Fp8":
        config.refuse_unknown(HARMLESS | {"activation_scale_ub"})
        return cls()

    @classmethod
    def from_modelopt(cls, config: Fields) -> "Fp8":
        files = config.sources or [config]
        config = Fields.merge([*files, *(file.child("quantization") for file in files)])
        config.choice("quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        config.refuse_unknown(_MODELOPT_FIELDS)
        return cls()

    def read(self, layer: StoredLayer) -> Unpacked:
        part, stored = next((part, x) for part in self.markers if (x := layer.peek(part)) is not None)
        block = self._block or (layer.shape if stored.numel() == 1 else (1, layer.shape[1]))
        codes = layer.take("weight", layer.shape, torch.float8_e4m3fn)
        scales = layer.take_per_block(part, block, *SCALE_DTYPES, torch.float8_e8m0fnu)
        return Unpacked(codes, 8, block, scales if scales.dtype in SCALE_DTYPES else scales.bfloat16())  # exact
