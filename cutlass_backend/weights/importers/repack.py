"""`cutlass_backend.repack_`."""

from torch import nn

from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.convert import Report, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.importers import torchao
from cutlass_backend.weights.importers.activations import quantizing, warn_not_quantized
from cutlass_backend.weights.selection import is_torchao, linear_layers
from cutlass_backend.weights.tokens import activation_type


def repack_(model: nn.Module, *, activations: str | None = None) -> Report:
    """Repacks the torchao weight of every `nn.Linear` under `model`, in place, and changes no value.

    `activations` works as in `quantize_`.
    Every layer is checked first, so an UnsupportedError or a WeightError leaves the model unchanged.
    """
    names = linear_layers(model, lambda layer, _: is_torchao(layer._parameters.get("weight")))
    tokens = None if activations is None else activation_type(activations)
    layers = {name: model.get_submodule(name) for name in names}
    had_activations = [name for name, layer in layers.items() if torchao.quantizes_activations(layer.weight)]

    def pack(_name: str, layer: nn.Module) -> CompressedWeight:
        weight = layer.get_parameter("weight")
        return quantizing(torchao.read(weight).pack(weight.dtype), tokens)

    # Packing twice, once as the check, spares holding a second copy of the whole model.
    report = replace_weights(model, layers, pack, check=pack)
    for layer in layers.values():
        vars(layer).pop("extra_repr", None)  # torchao's, which describes its own tensor
    if had_activations and not tokens:
        warn_not_quantized(f"torchao's weight in layer {had_activations[0]!r}")
    warn_if_mostly_skipped(report)
    return report
