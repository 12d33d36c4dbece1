"""`quant_method: fp8`: e4m3 weights with a scale for each block, as DeepSeek and Qwen ship, or for each tensor."""

import torch

from cutlass_backend.weights.importers.fields import Fields
from cutlass_backend.weights.importers.layer import SCALE_DTYPES, StoredLayer
from cutlass_backend.weights.importers.unpacked import Unpacked


class Fp8:
    # Despite its name, `weight_scale_inv` multiplies the codes too.
    markers: tuple[str, ...] = ("weight_scale_inv", "weight_scale")
    activation_parts: tuple[str, ...] = ("activation_scale", "input_scale", "kv_scale", "k_scale", "v_scale")

    def __init__(self, config: Fields) -> None:
        config.refuse("weight_scale_semantics")  # GPTQModel's variant has the same tensors, but divides by the scales
        self._block = config.block("weight_block_size") if "weight_block_size" in config else None

    def read(self, layer: StoredLayer) -> Unpacked:
        block = self._block or layer.shape
        part = next(marker for marker in self.markers if layer.peek(marker) is not None)
        codes = layer.take("weight", layer.shape, torch.float8_e4m3fn)
        scales = layer.take_per_block(part, block, *SCALE_DTYPES, torch.float8_e8m0fnu)
        return Unpacked(codes, 8, block, scales if scales.dtype in SCALE_DTYPES else scales.bfloat16())  # exact
