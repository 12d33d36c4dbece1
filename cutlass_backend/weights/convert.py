"""Finds the layers to convert, and puts packed weights in the place of their own: all of them, or none."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeGuard, cast

import torch
from torch import nn

from cutlass_backend import log
from cutlass_backend.errors import CutlassBackendWarning, SpecError, WeightError, require_type
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.weights import experts, naming, saving
from cutlass_backend.weights.formats import Sparse, gathered, is_distributed
from cutlass_backend.weights.layer import PackedLinear, set_weight
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.stacked import StackedLinear

Filter = Callable[[nn.Module, str], bool]
_FP8_TWO_OF_FOUR = 'sparsify_ and then quantize_(model, "fp8", activations="fp8")'
WHAT_IS_CONVERTED = "Only nn.Linear layers are converted, and by quantize_ also transformers' experts"
_OR_FILTER = "or leave it out with filter_fn"


def linear_layers(model: nn.Module, filter_fn: Filter | None) -> list[str]:
    require_type("model", model, nn.Module)
    if filter_fn is not None and not callable(filter_fn):
        raise SpecError(f"filter_fn must be a function of a module and its name, not {type(filter_fn).__name__}")
    adapters = _adapters(model)
    linears = [(name, x) for name, x in model.named_modules() if is_linear(x) and x not in adapters]
    return [name for name, layer in linears if filter_fn is None or filter_fn(layer, name)]


def is_linear(module: nn.Module) -> bool:
    """A layer of its own, and not a projection of converted experts."""
    return isinstance(module, nn.Linear) and not isinstance(module, StackedLinear)


def layers_to_round(model: nn.Module, filter_fn: Filter | None) -> list[str]:
    """The linear layers that `filter_fn` accepts, but for routers."""
    names, routers = linear_layers(model, filter_fn), experts.routers(model)
    return [name for name in names if model.get_submodule(name) not in routers]


def expert_projections(model: nn.Module, filter_fn: Filter | None) -> list[str]:
    """The names of both projections of each experts module that `filter_fn` accepts."""
    return [
        f"{name}.{projection}".lstrip(".")
        for name, module in model.named_modules()
        if experts.is_experts(module) and (filter_fn is None or _accepts_experts(filter_fn, module, name))
        for projection in experts.projections(module)
    ]


def _accepts_experts(filter_fn: Filter, module: nn.Module, name: str) -> bool:
    """A filter that reads what only a linear layer has, such as `in_features`, is about linear layers alone."""
    try:
        return filter_fn(module, name)
    except AttributeError as error:
        if error.obj is not module or error.name not in ("weight", "bias", "in_features", "out_features"):
            raise
        log.warn_once(f"experts are left as they are, since filter_fn reads {error.name!r}, which they do not have")
        return False


def _adapters(model: nn.Module) -> set[nn.Module]:
    """The modules that peft trains, which conversion would freeze."""
    return {
        module
        for parent in model.modules()
        for name in getattr(type(parent), "adapter_layer_names", ())
        if (adapter := parent._modules.get(name)) is not None
        for module in adapter.modules()
    }


def stored_weight(layer: nn.Module) -> torch.Tensor | None:
    """A layer's weight, or None if it is computed, as under a parametrisation."""
    return layer.weight if isinstance(layer, PackedLinear) else layer._parameters.get("weight")


def is_two_of_four(weight: object) -> TypeGuard[PackedWeight]:
    """Whether it is what `sparsify_` makes."""
    return isinstance(weight, PackedWeight) and isinstance(weight.packing, Sparse)


def is_torchao(weight: object) -> bool:
    return type(weight).__module__.partition(".")[0] == "torchao"


def plain_weight(layer: nn.Module, for_sparsity: bool = False) -> torch.Tensor:
    """A layer's weight, if it is a plain matrix that can be converted. Raises WeightError."""
    weight = stored_weight(layer)
    if weight is None:
        raise WeightError(f"its weight is computed, not stored; remove its parametrisation or pruning, {_OR_FILTER}")
    if isinstance(weight, PackedWeight):
        kind = weight.describe() if weight.activations else weight.format
        state = "2:4" if is_two_of_four(weight) else f"quantised, as {kind}"
        if for_sparsity != is_two_of_four(weight):
            state += f", and a weight is both quantised and 2:4 only after {_FP8_TWO_OF_FOUR}"
        raise WeightError(f"it is already {state}; start from dense weights, {_OR_FILTER}")
    if is_torchao(weight):
        raise WeightError(f"its weight is torchao's {type(weight).__name__}; convert it with repack_, {_OR_FILTER}")
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        raise WeightError(f"its weight is a {weight.layout} {type(weight).__name__}; make it plain, {_OR_FILTER}")
    if isinstance(layer, StackedLinear):
        weight = weight.flatten(0, -2)  # a copy, if the model holds it transposed
    check_matrix(weight)
    return weight


def check_matrix(weight: torch.Tensor) -> None:
    if weight.dtype not in TORCH_DTYPES.values():
        raise WeightError(f"its weight is {weight.dtype}; cast it to bf16, fp16 or fp32, {_OR_FILTER}")
    if weight.dim() != 2 or weight.numel() == 0:
        raise WeightError(f"its weight is {list(weight.shape)}; make it a matrix that is not empty, {_OR_FILTER}")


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
    pack: Callable[[str, nn.Module], PackedWeight],
    check: Callable[[str, nn.Module], object] | None = None,
) -> Report:
    """Sets the weight of each named layer to `pack(name, layer)`. Layers that share a weight are packed once.

    Without `check`, every weight is packed before any is replaced. With it, every layer is checked, and then each
    is packed and replaced in turn, which frees its old weight; so `check` must raise whatever `pack` would.
    """
    layers = {name: experts.layer_at(model, name) for name in names}
    refuse_offloaded(layers)
    refuse_scattered_experts(model, layers)
    groups = sharing_a_weight(layers)

    def packed(name: str) -> PackedWeight:
        with naming(name), torch.inference_mode(False), torch.no_grad():
            weight, old = pack(name, unsharded(layers[name])), getattr(layers[name], "weight", None)
            if old is not None and old.shape != weight.shape and not isinstance(layers[name], StackedLinear):
                raise WeightError(f"its weight is {list(old.shape)}, but the packed one is {list(weight.shape)}")
            return weight

    weights: Iterable[PackedWeight] = (packed(first) for first, *_ in groups)
    if check is None:
        weights = list(weights)
        for (first, *_), weight in zip(groups, weights, strict=True):
            with naming(first):
                check_sharding(layers[first], weight)
    else:
        for first, *_ in groups:
            with naming(first), torch.no_grad():
                check(first, whole := unsharded(layers[first]))
                if whole is not layers[first]:
                    check_sharding(
                        layers[first], pack(first, layer_holding(cast(torch.Tensor, whole.weight).to("meta")))
                    )

    converted_bytes = packed_bytes = 0
    for group, weight in zip(groups, weights, strict=True):
        install(weight, [layers[name] for name in group])
        for name in group:
            experts.attach(model, name, layers[name])
        converted_bytes += weight.numel() * weight.dtype.itemsize
        packed_bytes += weight.packed_bytes
    saving.add_model_hook(model)
    dense = _dense_weights(model)
    return Report(converted_bytes, packed_bytes, sum(dense.values()), tuple(layers), tuple(dense))


def install(weight: torch.Tensor, layers: Sequence[nn.Module], requires_grad: bool = False) -> None:
    """Makes a whole weight, packed or dense, that of each layer. A layer that was sharded is sharded as before."""
    is_packed = isinstance(weight, PackedWeight)
    with torch.inference_mode(False), _sharding().resharding(layers) if is_sharded(layers[0]) else nullcontext():
        parameter = nn.Parameter(weight, requires_grad)
        for layer in layers:
            set_weight(layer, parameter)
            (saving.add_hooks if is_packed else saving.remove_hooks)(layer)


def refuse_offloaded(layers: dict[str, nn.Module]) -> None:
    for name, layer in layers.items():
        if experts.is_offloaded(layer):
            with naming(name):
                raise WeightError(f"accelerate has offloaded it; convert the model before offloading, {_OR_FILTER}")


def refuse_scattered_experts(model: nn.Module, names: Iterable[str]) -> None:
    """Converting experts, either way, moves parameters between modules, which accelerate and FSDP would not follow."""
    for name in names:
        if (owner := experts.owner_of(model, name)) is None:
            continue
        refuse_offloaded({name: owner})
        is_managed = "torch.distributed.fsdp" in sys.modules and _sharding().is_managed(owner)
        if is_managed or any(map(is_sharded, experts.converted(owner).values())):
            with naming(name):
                raise WeightError(f"it is sharded; convert experts only while they are whole, {_OR_FILTER}")
        if hasattr(model.get_submodule(name.rpartition(".")[0].rpartition(".")[0]), "get_base_layer"):
            with naming(name):
                raise WeightError(f"a peft adapter wraps these experts; merge it first, {_OR_FILTER}")


def is_sharded(layer: nn.Module) -> bool:
    """Whether tensor parallelism or FSDP manages its weight. Between forward and backward, FSDP's may be plain."""
    if any(is_distributed(x) for name, x in layer._parameters.items() if name != "bias"):
        return True
    return (
        "torch.distributed.fsdp" in sys.modules
        and bool(layer._load_state_dict_post_hooks)
        and _sharding().is_managed(layer)
    )


def check_sharding(layer: nn.Module, weight: PackedWeight) -> None:
    """Raises WeightError unless that weight can be sharded as the layer's own is."""
    if is_sharded(layer):
        _sharding().check(layer, weight)


def unsharded(layer: nn.Module) -> nn.Module:
    """The layer, or a stand-in that holds its whole weight. Every rank then converts the same values alike."""
    if (weight := stored_weight(layer)) is None or not is_sharded(layer):
        return layer
    if isinstance(weight, PackedWeight):
        return layer_holding(PackedWeight(weight.gathered_parts(), weight.packing, weight.dtype))
    return layer_holding(gathered(weight.detach()))


def layer_holding(weight: torch.Tensor, bias: nn.Parameter | None = None) -> nn.Linear:
    """A linear layer around a frozen weight, which is not copied."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), bias  # type: ignore[assignment]
    return layer


def _sharding() -> Any:
    from cutlass_backend.weights import sharding  # torch's DTensor and FSDP take a second to import

    return sharding


def warn_if_mostly_skipped(report: Report) -> None:
    """A public function must call this directly, so that the warning names the user's line."""
    if report.skipped_bytes > report.converted_bytes or not report.converted:
        largest = f"; the largest are {', '.join(report.skipped[:3])}" if report.skipped else ""
        message = f"cutlass_backend: most weights were skipped ({report}{largest}). {WHAT_IS_CONVERTED}"
        warnings.warn(message, CutlassBackendWarning, stacklevel=3)


def sharing_a_weight(layers: dict[str, nn.Module]) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name, layer in layers.items():
        weight = stored_weight(layer)
        groups.setdefault(id(layer) if weight is None else _identity(weight), []).append(name)
    return list(groups.values())


def _identity(x: torch.Tensor) -> object:
    """A key that shared weights have in common, even as separate parameters after `assign=True`."""
    if isinstance(x, PackedWeight):
        return x.transposed, *map(_identity, x.parts.values())
    if type(x) is nn.Parameter and x.layout == torch.strided and x.data_ptr():
        return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()
    return id(x)


def _dense_weights(model: nn.Module) -> dict[str, int]:
    packed = {
        id(x) for layer in model.modules() if isinstance(layer, PackedLinear) for x in layer.weight.parts.values()
    }
    sizes = {
        name: x.numel() * x.element_size()
        for name, x in model.named_parameters()
        if not isinstance(x, PackedWeight | nn.UninitializedParameter) and x.dim() >= 2 and id(x) not in packed
    }
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count:,} bytes"
