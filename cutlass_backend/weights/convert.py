"""Puts packed weights in the place of a model's own: all of them, or none."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from cutlass_backend.errors import CutlassBackendWarning, WeightError
from cutlass_backend.weights import saving
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.naming import naming


@dataclass(frozen=True)
class Report:
    """What a conversion did. Parameters of two or more dimensions count as weights, and shared ones count once."""

    converted_bytes: int  # of the converted weights, as dense tensors
    packed_bytes: int  # of the same weights now
    skipped_bytes: int  # of the weights that are still dense
    converted: tuple[str, ...] = field(repr=False)  # the names of layers
    skipped: tuple[str, ...] = field(repr=False)  # the names of parameters, largest first

    def __str__(self) -> str:
        return (
            f"converted {len(self.converted)} layers from {_size(self.converted_bytes)} to {_size(self.packed_bytes)}; "
            f"skipped {len(self.skipped)} weights of {_size(self.skipped_bytes)}"
        )


def replace_weights(
    model: nn.Module,
    names: Iterable[str],
    pack: Callable[[str, nn.Module], CompressedWeight],
    check: Callable[[str, nn.Module], object] | None = None,
) -> Report:
    """Sets the weight of each named layer to `pack(name, layer)`. Layers that share a weight are packed once.

    Without `check`, every weight is packed before any is replaced. With it, every layer is checked, and then each
    is packed and replaced in turn, which frees its old weight; so `check` must raise whatever `pack` would.
    """
    layers = {name: model.get_submodule(name) for name in names}
    groups = _sharing_a_weight(layers)

    def packed(name: str) -> CompressedWeight:
        with naming(name), torch.inference_mode(False), torch.no_grad():
            weight, old = pack(name, layers[name]), getattr(layers[name], "weight", None)
            if old is not None and old.shape != weight.shape:
                raise WeightError(f"its weight is {list(old.shape)}, but the packed one is {list(weight.shape)}")
            return weight

    weights: Iterable[CompressedWeight] = (packed(first) for first, *_ in groups)
    if check is None:
        weights = list(weights)
    else:
        for first, *_ in groups:
            with naming(first), torch.no_grad():
                check(first, layers[first])

    converted_bytes = packed_bytes = 0
    for group, weight in zip(groups, weights, strict=True):
        install(weight, [layers[name] for name in group])
        converted_bytes += weight.numel() * weight.dtype.itemsize
        packed_bytes += weight.packed_bytes
    saving.add_model_hook(model)
    dense = _dense_weights(model)
    return Report(converted_bytes, packed_bytes, sum(dense.values()), tuple(layers), tuple(dense))


def install(weight: CompressedWeight, layers: Iterable[nn.Module]) -> None:
    """Makes it the weight of each layer, whose state dict then holds plain tensors."""
    with torch.inference_mode(False):
        parameter = nn.Parameter(weight, requires_grad=False)
    for layer in layers:
        layer.weight = parameter
        saving.add_hooks(layer)


def warn_if_mostly_skipped(report: Report) -> None:
    """To be called by a public function, whose caller the warning names."""
    if report.skipped_bytes > report.converted_bytes or not report.converted:
        largest = f"; the largest are {', '.join(report.skipped[:3])}" if report.skipped else ""
        message = f"cutlass_backend: most weights were skipped ({report}{largest}). Only nn.Linear layers are converted"
        warnings.warn(message, CutlassBackendWarning, stacklevel=3)


def _sharing_a_weight(layers: dict[str, nn.Module]) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name, layer in layers.items():
        weight = layer._parameters.get("weight")
        groups.setdefault(id(layer) if weight is None else _identity(weight), []).append(name)
    return list(groups.values())


def _identity(x: torch.Tensor) -> object:
    """Loading with `assign=True` leaves shared weights as separate parameters over the same memory."""
    if type(x) is nn.Parameter and x.layout == torch.strided and x.data_ptr():
        return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()
    return id(x)


def _dense_weights(model: nn.Module) -> dict[str, int]:
    sizes = {
        name: x.numel() * x.element_size()
        for name, x in model.named_parameters()
        if not isinstance(x, CompressedWeight | nn.UninitializedParameter) and x.dim() >= 2
    }
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count:,} bytes"
