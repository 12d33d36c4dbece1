"""`cutlass_backend.sparsify_`."""

import torch
from torch import nn
from torch.sparse import SparseSemiStructuredTensor

from cutlass_backend.errors import require_type
from cutlass_backend.weights import selection, semi_structured, two_of_four
from cutlass_backend.weights.convert import Report, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.sparse import SparseWeight


def sparsify_(model: nn.Module, prune: bool = False, filter_fn: selection.Filter | None = None) -> Report:
    """Compresses the weight of every `nn.Linear` under `model` to two of every four values along K, in place.

    Weights are dense ones that already have that pattern, or torch's `SparseSemiStructuredTensor`s, and keep their
    values. With `prune=True` any weight will do, and each group keeps its two of largest magnitude.
    `filter_fn(layer, name)` says whether to convert a linear layer.
    Every layer is checked first, so a WeightError leaves the model unchanged.
    """
    names = selection.linear_layers(model, filter_fn)
    require_type("prune", prune, bool)

    def check(_name: str, layer: nn.Module) -> None:
        weight = _dense_weight(layer)
        if not prune:
            two_of_four.check_pattern(weight)

    def pack(_name: str, layer: nn.Module) -> SparseWeight:
        return two_of_four.compress(_dense_weight(layer), prune)

    report = replace_weights(model, names, pack, check)
    warn_if_mostly_skipped(report)
    return report


def _dense_weight(layer: nn.Module) -> torch.Tensor:
    weight: torch.Tensor | None = layer._parameters.get("weight")
    if isinstance(weight, SparseSemiStructuredTensor):
        selection.check_matrix(weight)
        return semi_structured.read(weight)
    return selection.plain_weight(layer, for_sparsity=True).detach()
