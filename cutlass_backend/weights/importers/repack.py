"""`cutlass_backend.repack_`."""

from torch import nn

from cutlass_backend.weights.convert import Report, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.importers import activations, torchao
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.selection import is_torchao, linear_layers


def repack_(model: nn.Module) -> Report:
    """Repacks the torchao weight of every `nn.Linear` under `model`, in place, and changes no value.

    Every layer is checked first, so an UnsupportedError or a WeightError leaves the model unchanged.
    """
    names = linear_layers(model, lambda layer, _: is_torchao(layer._parameters.get("weight")))
    layers = {name: model.get_submodule(name) for name in names}
    had_activations = [name for name, layer in layers.items() if torchao.quantizes_activations(layer.weight)]

    # Packing twice, once as the check, spares holding a second copy of the whole model.
    report = replace_weights(model, layers, _pack, check=_pack)
    for layer in layers.values():
        vars(layer).pop("extra_repr", None)  # torchao's, which describes its own tensor
    if had_activations:
        activations.warn_not_quantized(f"torchao's weight in layer {had_activations[0]!r}")
    warn_if_mostly_skipped(report)
    return report


def _pack(_name: str, layer: nn.Module) -> PackedWeight:
    weight = layer.get_parameter("weight")
    return torchao.read(weight).pack(weight.dtype)
