"""Finds a mixture of experts' modules, and exchanges their 3-D parameters for layers that can be converted.

An experts module is one of transformers' `use_experts_implementation` classes. It has one parameter for each of its two
projections. Converting one puts a `StackedLinear` of the same name in its place.
Pickled models name `Pinned` and `load_dense`, so those names are a stored format.
"""

import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutlass_backend.errors import CutlassBackendWarning, FormatError, WeightError
from cutlass_backend.weights import naming
from cutlass_backend.weights.formats import is_distributed
from cutlass_backend.weights.layer import EagerGemm
from cutlass_backend.weights.stacked import StackedLinear, Usage, dense_gemm

IMPLEMENTATION = "cutlass"  # our name in transformers' table of experts implementations
_FLAGS = {"config", "has_gate", "has_bias", "is_transposed"}
_ROUTERS = ("gate", "router")
_ACTIVATIONS = {
    ("torch.nn.modules.activation", "ReLU"): "relu",
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


class Pinned:
    """The config of converted experts, which only our implementation can run, whichever the model asks for."""

    _experts_implementation = IMPLEMENTATION

    def __init__(self, shared: object, parameters: list[str]) -> None:
        self.shared = shared
        self.parameters = parameters  # the dense module's, in order, since optimizers save their state by position

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # copy and pickle look these up before there is any state
            raise AttributeError(name)
        return getattr(self.shared, name)


def is_experts(module: nn.Module) -> bool:
    return vars(module).keys() >= _FLAGS and all(hasattr(module, name) for name in projections(module))


def projections(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def routers(model: nn.Module) -> set[nn.Module]:
    """The modules that choose among experts. Rounding their weights would send tokens to other experts."""
    return {
        module
        for block in model.modules()
        for name in _ROUTERS
        if (router := block._modules.get(name)) is not None and any(map(_holds_experts, block.children()))
        for module in router.modules()
    }


def _holds_experts(module: nn.Module) -> bool:
    """peft wraps a module whose parameters it adapts."""
    return is_experts(module.get_base_layer() if hasattr(module, "get_base_layer") else module)  # type: ignore[operator]


def owner_of(model: nn.Module, name: str) -> nn.Module | None:
    """The experts module, if that is the name of one of its projections."""
    path, _, leaf = name.rpartition(".")
    if leaf not in ("gate_up_proj", "up_proj", "down_proj"):
        return None
    module = model.get_submodule(path)
    return module if is_experts(module) and leaf in projections(module) else None


def by_channel(module: nn.Module, weight: Tensor) -> Tensor:
    """A projection's parameter as [experts, N, K], or the reverse."""
    return weight.mT if module.is_transposed else weight


def layer_at(model: nn.Module, name: str) -> nn.Module:
    """The named layer. For a dense projection it is a new one on the same memory, for `attach`. Raises WeightError."""
    if (owner := owner_of(model, name)) is None or isinstance(getattr(owner, _leaf(name)), nn.Module):
        return model.get_submodule(name)
    weight = owner._parameters.get(_leaf(name))
    if type(weight) is not nn.Parameter or weight.dim() != 3:
        state = "computed, not stored" if weight is None else f"a {type(weight).__name__} of shape {list(weight.shape)}"
        state = "sharded, and experts can be converted only while they are whole" if is_distributed(weight) else state
        with naming(name):
            raise WeightError(f"its weight is {state}; leave the experts out with filter_fn")
    return layer_holding(owner, name, weight.detach())


def layer_holding(module: nn.Module, name: str, weight: Tensor) -> StackedLinear:
    """A layer around a tensor in the shape of the named projection, which is not copied."""
    return StackedLinear(by_channel(module, weight), _usage(module, _leaf(name), is_dense=False))


def fusable_gate(module: Any, is_dense: bool) -> str | None:
    """The activation with which the first GEMM's epilogue computes the module's `_apply_gate`, if there is one."""
    if not module.has_gate or (is_dense and module.is_transposed) or "_apply_gate" in module.__dict__:
        return None
    if type(module)._apply_gate.__name__ != "_default_apply_gate":
        return None
    kind = type(module.act_fn)
    return "silu" if module.act_fn is functional.silu else _ACTIVATIONS.get((kind.__module__, kind.__name__))


def rows_per_token(module: Any) -> int:
    """How many experts a token goes to, or all of them if the config does not say."""
    top_k, down = getattr(module.config, "num_experts_per_tok", None), module.down_proj
    return top_k if isinstance(top_k, int) else int(down.shape[0] if isinstance(down, Tensor) else down.num_experts)


def dense_gemms(module: nn.Module) -> list[EagerGemm | None]:
    """What eager calls run for the projections that are not converted, if the module asks for our implementation."""
    if module.config._experts_implementation != IMPLEMENTATION:  # type: ignore[union-attr]
        return []
    return [
        dense_gemm(by_channel(module, weight.detach()), _usage(module, name, is_dense=True))
        for name in projections(module)
        if type(weight := module._parameters.get(name)) is nn.Parameter and weight.is_cuda and weight.itemsize == 2
    ]


def _usage(module: nn.Module, name: str, is_dense: bool) -> Usage:
    is_first = name != "down_proj"
    return bool(module.has_bias), is_first, fusable_gate(module, is_dense) if is_first else None


def attach(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Puts what `layer_at` gave into the model, unless it is there already."""
    if (owner := owner_of(model, name)) is None or _leaf(name) not in owner._parameters:
        return
    if not isinstance(owner.config, Pinned):
        vars(owner)["config"] = Pinned(owner.config, list(owner._parameters))
        owner.register_load_state_dict_pre_hook(load_dense)
    del owner._parameters[_leaf(name)]
    owner.add_module(_leaf(name), layer.train(owner.training))
    _move_to_end(owner._modules, projections(owner))


def dense_weight(module: nn.Module, name: str) -> Tensor:
    """A converted projection's values, in the shape of the parameter that it replaced."""
    layer = cast(StackedLinear, module.get_submodule(name))
    with torch.inference_mode(False), torch.no_grad():
        return by_channel(module, layer.weight.to_dense().view(layer.num_experts, -1, layer.in_features)).contiguous()


def detach(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    """The inverse of `attach`."""
    del module._modules[name]
    module._parameters[name], pinned = weight, cast(Pinned, module.config)
    _move_to_end(module._parameters, pinned.parameters)
    if not converted(module):
        vars(module)["config"] = pinned.shared
        hooks = module._load_state_dict_pre_hooks.items()  # replaced, not changed: torch may be running them
        kept = [(key, hook) for key, hook in hooks if getattr(hook, "hook", None) is not load_dense]
        module._load_state_dict_pre_hooks = OrderedDict(kept)


def load_dense(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Turns projections back that a state dict holds dense, as one does whose experts were left out of `quantize_`."""
    for name, layer in converted(module).items():
        if prefix + name not in state:
            continue
        with naming(prefix + name):
            if any(map(is_distributed, layer.parameters())) or is_offloaded(layer):
                raise FormatError("the state dict holds it dense; leave the experts out of quantize_ with filter_fn")
        detach(module, name, nn.Parameter(dense_weight(module, name), requires_grad=False))
        # The text names no layer, so Python shows it once for a whole model.
        message = "cutlass_backend: the state dict holds dense experts, so the model's are dense again"
        warnings.warn(message, CutlassBackendWarning, stacklevel=1)


def converted(module: nn.Module) -> dict[str, StackedLinear]:
    return {name: x for name, x in module._modules.items() if isinstance(x, StackedLinear)}


def is_offloaded(module: nn.Module) -> bool:
    """accelerate keeps such a module's values elsewhere, and would put them back in their old form."""
    return hasattr(module, "_hf_hook") and any(x.is_meta for x in module.parameters(recurse=False))


def _move_to_end(entries: dict[str, Any], names: Iterable[str]) -> None:
    entries.update({name: entries.pop(name) for name in names if name in entries})


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
