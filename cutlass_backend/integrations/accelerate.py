"""Lets accelerate offload and load converted layers, whose parameters have other names in a state dict."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch
import wrapt
from torch import nn

from cutlass_backend.errors import FormatError
from cutlass_backend.inductor import compat
from cutlass_backend.weights import naming
from cutlass_backend.weights.header import is_same_format
from cutlass_backend.weights.layer import PackedLinear, parameter_name, saved_name

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
_HOOK = compat.Hook(
    "accelerate",
    "integrations.accelerate",
    wraps={
        "accelerate.hooks:AlignDevicesHook.init_hook(module)": "init_hook",
        "accelerate.utils.modeling:set_module_tensor_to_device(module, tensor_name, device, value)": "set_tensor",
        "accelerate.utils.fsdp_utils:fsdp2_load_full_state_dict(accelerator, model, full_sd)": "load_into_fsdp",
    },
    loss="accelerate cannot offload quantised or 2:4 layers",
)


def install(_module: ModuleType) -> None:
    compat.apply(_HOOK)


class _ByParameter(Mapping[str, torch.Tensor]):
    """Offloaded tensors, which are stored under their keys in the state dict, by the names of a module's parameters."""

    def __init__(self, stored: Mapping[str, torch.Tensor], keys: dict[str, str]) -> None:
        self._stored, self._keys = stored, keys

    def __getitem__(self, name: str) -> torch.Tensor:
        try:
            return self._stored[self._keys.get(name, name)]
        except KeyError:  # `from_pretrained` offloads to the disk under the parameters' own names
            return self._stored[name]

    def __getattr__(self, name: str) -> Any:
        """transformers reads the `dataset` and `prefix` of accelerate's mapping."""
        return getattr(object.__getattribute__(self, "_stored"), name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def init_hook(original: Callable[..., nn.Module], hook: Any, args: Arguments, kwargs: Keywords) -> nn.Module:
    (module,) = (*args, *kwargs.values())
    if hook.offload and hook.weights_map is not None:
        keys: dict[str, str] = {}
        for path, layer in module.named_modules() if hook.place_submodules else [("", module)]:
            if isinstance(layer, PackedLinear):
                prefix = path and f"{path}."
                with naming(f"{getattr(hook.weights_map, 'prefix', '')}{path}".strip(".")):
                    _check_header(layer, hook.weights_map.get(f"{prefix}weight"))
                keys |= {prefix + name: prefix + saved_name(layer, name) for name in layer._parameters}
        if keys:
            hook.weights_map = _ByParameter(hook.weights_map, keys)
    return original(module)


def set_tensor(original: Callable[..., None], _instance: None, args: Arguments, kwargs: Keywords) -> None:
    """`load_checkpoint_in_model` calls this with each key of a state dict."""
    call = inspect.signature(original).bind(*args, **kwargs).arguments
    path, weight, part = f".{call['tensor_name']}".rpartition(".weight")
    layer = _submodule(call["module"], path[1:]) if weight and part[:1] in ("", ".") else None
    if not isinstance(layer, PackedLinear):
        return original(*args, **kwargs)
    with naming(path[1:]):
        if not part:
            return _check_header(layer, call.get("value"))
        if (name := parameter_name(layer, f"weight{part}")) is None:
            raise FormatError(f"it has no weight{part}; convert the model as the checkpoint's was")
    dtype = call.get("dtype") if part == ".values" else None  # codes and scales keep theirs
    return original(**call | {"module": layer, "tensor_name": name, "dtype": dtype})


def load_into_fsdp(original: Callable[..., nn.Module], _instance: None, args: Arguments, kwargs: Keywords) -> nn.Module:
    accelerator, model, *rest = args
    original(accelerator, _WeightsAsModules(model), *rest, **kwargs)
    return cast(nn.Module, model)


class _WeightsAsModules(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model, for code that takes all but the last name in a state dict's key for the path of a module."""

    def get_submodule(self, target: str) -> object:
        path, _, name = target.rpartition(".")
        if name == "weight" and isinstance(layer := _submodule(self.__wrapped__, path), PackedLinear):
            return SimpleNamespace(**layer.weight.saved()[1])
        return self.__wrapped__.get_submodule(target)


def _submodule(model: nn.Module, path: str) -> object:
    try:
        return model.get_submodule(path)
    except AttributeError:  # accelerate has its own message for that
        return None


def _check_header(layer: PackedLinear, saved: torch.Tensor | None) -> None:
    """accelerate compares only shapes, which two formats can share. Raises FormatError."""
    if saved is None or saved.is_meta:
        return
    own, found = layer.weight.saved()[0], bytes(saved.tolist()) if saved.dtype == torch.uint8 else b"dense"
    if not is_same_format(own.encode(), found):
        raise FormatError(
            f"its weight is {own}, but the stored one is {found.decode(errors='replace')}; convert the model as the "
            "checkpoint's was, or use load_state_dict with assign=True"
        )
