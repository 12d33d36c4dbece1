"""The layers that `quantize_` and `sparsify_` convert, and what their weights must be."""

from collections.abc import Callable

import torch
from torch import nn

from cutlass_backend.errors import SpecError, WeightError, require_type
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.packed import PackedWeight

Filter = Callable[[nn.Module, str], bool]
_FP8_TWO_OF_FOUR = 'sparsify_ and then quantize_(model, "fp8", activations="fp8")'
_OR_FILTER = "or leave it out with filter_fn"


def linear_layers(model: nn.Module, filter_fn: Filter | None) -> list[str]:
    require_type("model", model, nn.Module)
    if filter_fn is not None and not callable(filter_fn):
        raise SpecError(f"filter_fn must be a function of a module and its name, not {type(filter_fn).__name__}")
    linears = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return [name for name, layer in linears if filter_fn is None or filter_fn(layer, name)]


def is_torchao(weight: object) -> bool:
    return type(weight).__module__.partition(".")[0] == "torchao"


def plain_weight(layer: nn.Module, for_sparsity: bool = False) -> torch.Tensor:
    """Raises WeightError."""
    weight: torch.Tensor | None = layer._parameters.get("weight")
    if weight is None:
        raise WeightError(f"its weight is computed, not stored; remove its parametrisation or pruning, {_OR_FILTER}")
    if isinstance(weight, CompressedWeight):
        kind = weight.format if isinstance(weight, PackedWeight) else weight.describe()
        state = "2:4" if weight.IS_SPARSE else f"quantised, as {kind}"
        if for_sparsity != weight.IS_SPARSE:
            state += f", and a weight is both quantised and 2:4 only after {_FP8_TWO_OF_FOUR}"
        raise WeightError(f"it is already {state}; start from dense weights, {_OR_FILTER}")
    if is_torchao(weight):
        raise WeightError(f"its weight is torchao's {type(weight).__name__}; convert it with repack_, {_OR_FILTER}")
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        raise WeightError(f"its weight is a {weight.layout} {type(weight).__name__}; make it plain, {_OR_FILTER}")
    check_matrix(weight)
    return weight


def check_matrix(weight: torch.Tensor) -> None:
    if weight.dtype not in TORCH_DTYPES.values():
        raise WeightError(f"its weight is {weight.dtype}; cast it to bf16, fp16 or fp32, {_OR_FILTER}")
    if weight.dim() != 2 or weight.numel() == 0:
        raise WeightError(f"its weight is {list(weight.shape)}; make it a matrix that is not empty, {_OR_FILTER}")
