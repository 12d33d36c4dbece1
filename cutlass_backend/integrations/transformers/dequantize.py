"""`cutlass_backend.dequantize_`, which also takes back what `from_pretrained` noted on the model."""

from torch import nn

from cutlass_backend.weights import dequantize
from cutlass_backend.weights.convert import Filter


def dequantize_(model: nn.Module, filter_fn: Filter | None = None) -> None:
    """Makes every quantised or 2:4 layer under `model`, experts included, dense with the same values, in place.

    The new weights are frozen if any other parameter is, or if an adapter wraps them.
    `filter_fn(layer, name)` says whether to convert a layer.
    """
    dequantize.dequantize_(model, filter_fn)
    for module in model.modules():
        if describe := getattr(vars(module).get("hf_quantizer"), "describe_layers", None):
            describe(module)
