"""Teaches DDP, FSDP2, `parallelize_module` and torch's distributed state dicts about converted layers."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import nn

from cutlass_backend.errors import FormatError
from cutlass_backend.inductor import compat
from cutlass_backend.weights import naming, saving
from cutlass_backend.weights.convert import is_sharded
from cutlass_backend.weights.formats import SAVED_PARTS
from cutlass_backend.weights.importers.files import is_header
from cutlass_backend.weights.layer import PackedLinear, saved_name

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
_CHECKED = "cutlass_backend has checked the plan"


def install_ddp(_module: ModuleType) -> None:
    compat.apply(compat.BROADCAST)


def install_fsdp(_module: ModuleType) -> None:
    compat.apply(compat.FSDP, _allow_integer_parameters)


def install_tensor_parallel(_module: ModuleType) -> None:
    compat.apply(compat.TENSOR_PARALLEL)


def install_state_dict(_module: ModuleType) -> None:
    compat.apply(compat.STATE_DICT)


def broadcast_fp8_as_bytes(original: Callable[..., None], _instance: None, args: Arguments, kwargs: Keywords) -> None:
    """gloo has no FP8 type."""
    call = inspect.signature(original).bind(*args, **kwargs)
    tensors = call.arguments["module_states"]
    call.arguments["module_states"] = [x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x for x in tensors]
    original(*call.args, **call.kwargs)


class _IntegersNeedNoGradient(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands for `torch.nn` in FSDP, which before torch 2.16 asks for gradients of a shard and only then freezes it."""

    @staticmethod
    def Parameter(data: torch.Tensor, requires_grad: bool = True) -> nn.Parameter:  # noqa: N802
        return nn.Parameter(data, requires_grad and (data.is_floating_point() or data.is_complex()))


def _allow_integer_parameters() -> None:
    if torch.__version__ < "2.16":
        vars(sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"])["nn"] = _IntegersNeedNoGradient(nn)


def keep_part_dtypes(original: Callable[..., None], parameter: Any, args: Arguments, kwargs: Keywords) -> None:
    """Mixed precision casts 2:4 values as it would a dense weight, but must not touch codes, scales or metadata."""
    original(*args, **kwargs)
    layer, name = parameter._module_info.module, parameter._module_info.param_name
    if saved_name(layer, name) not in (name, "weight.values"):
        parameter.param_dtype = None


def partition(original: Callable[..., None], style: Any, args: Arguments, kwargs: Keywords) -> None:
    """Column- or row-wise parallelism for a converted layer. Torch would cut every part along its first dimension."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from cutlass_backend.weights import sharding

    _, layer, mesh = inspect.signature(original).bind(*args, **kwargs).args
    if not isinstance(layer, PackedLinear):
        return original(*args, **kwargs)
    dim = _dim_of(style)
    sharding.shard_(layer, mesh, dim, style.src_data_rank)
    if layer.bias is not None:
        bias = distribute_tensor(
            layer.bias, mesh, [Replicate() if dim else Shard(0)], src_data_rank=style.src_data_rank
        )
        layer.bias = nn.Parameter(bias, layer.bias.requires_grad)
    return None


def _dim_of(style: object) -> int:
    from torch.distributed.tensor.parallel import RowwiseParallel

    return int(isinstance(style, RowwiseParallel))


def check_plan(original: Callable[..., nn.Module], _instance: None, args: Arguments, kwargs: Keywords) -> nn.Module:
    """Raises any layer's WeightError before `parallelize_module` has changed the first.

    Users hold torch's own function, since they imported it by name. It calls this wrapper for each entry of its plan,
    so the first such call reads the whole plan from the outermost frame, and marks that as checked.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is original.__code__]
    if frames and not (outermost := frames[-1].f_locals).get(_CHECKED):
        outermost[_CHECKED] = True
        _dry_run(original, outermost["module"], outermost["device_mesh"], outermost["parallelize_plan"])
    return original(*args, **kwargs)


def _dry_run(parallelize: Callable[..., nn.Module], model: nn.Module, mesh: Any, plan: dict[str, Any]) -> None:
    """Lets torch match the plan's patterns, with styles that only check."""
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

    from cutlass_backend.weights import sharding, tensor_parallel

    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, PackedLinear)}

    class Check(ParallelStyle):
        def __init__(self, style: ParallelStyle) -> None:
            self.style = style

        def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
            if isinstance(module, PackedLinear) and isinstance(self.style, ColwiseParallel | RowwiseParallel):
                with naming(names[module]):
                    sharding.refuse_experts(module)
                    tensor_parallel.check(module._packing, module._parts(), device_mesh, _dim_of(self.style))
            return module

    if names:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real run repeats them
            parallelize(model, mesh, {pattern: Check(style) for pattern, style in plan.items()})


def saved_state(
    original: Callable[..., Iterator[tuple[str, Any]]], _instance: None, args: Arguments, kwargs: Keywords
) -> Iterator[tuple[str, Any]]:
    """Torch takes a parameter's name for its key in the state dict. A converted layer has other keys, and a header."""
    layers = {
        id(x): layer for layer in args[0].modules() if isinstance(layer, PackedLinear) for x in layer._parts().values()
    }
    for name, value in original(*args, **kwargs):
        path, dot, leaf = name.rpartition(".")
        if (layer := layers.get(id(value))) is None:
            yield name, value
            continue
        if leaf == f"weight_{layer._part_names[0]}":
            yield f"{path}{dot}weight", _as_tensor(layer.weight.saved()[0]).to(value.device)
        yield f"{path}{dot}{saved_name(layer, leaf)}", value


def saved_fqns(original: Callable[..., set[str]], _instance: None, args: Arguments, kwargs: Keywords) -> set[str]:
    """For `ignore_frozen_params`, which removes a key from the state dict for each frozen parameter."""
    model, name, *rest = args
    path, dot, leaf = name.rpartition(".")
    if leaf.startswith("weight_"):
        with suppress(AttributeError):
            name = f"{path}{dot}{saved_name(model.get_submodule(path), leaf)}"
    return original(model, name, *rest, **kwargs)


def get_state(original: Callable[..., Keywords], _instance: None, args: Arguments, kwargs: Keywords) -> Keywords:
    """`ignore_frozen_params` removes a converted layer's parameters, and its header must go with them."""
    state, (_, options) = original(*args, **kwargs), args
    if options.ignore_frozen_params:
        for key in [key for key, x in state.items() if isinstance(x, torch.Tensor) and is_header(key, x)]:
            del state[key]
    return state


def load_state(original: Callable[..., Any], _instance: None, args: Arguments, kwargs: Keywords) -> Any:
    """Torch copies a full state dict into the shards before a layer can check or cast it, so that is done first."""
    from torch.distributed.checkpoint.state_dict import _get_fqns

    model, state, options = args
    sharded = {name: x for name, x in model.named_modules() if isinstance(x, PackedLinear) and is_sharded(x)}
    if sharded and (options.full_state_dict or options.broadcast_from_rank0):
        errors: list[FormatError | None] = [None]
        try:
            for name, layer in sharded.items():
                (key,) = _get_fqns(model, f"{name}.weight".lstrip("."))
                _fit(layer, state, key)
        except FormatError as error:
            errors = [error]
        if options.broadcast_from_rank0:
            torch.distributed.broadcast_object_list(errors, src=0)
        if errors[0]:
            raise errors[0]
    return original(*args, **kwargs)


def _fit(layer: PackedLinear, state: Keywords, key: str) -> None:
    """Rewrites one saved weight in the layer's own version and dtypes. Raises FormatError."""
    names = [key, *(f"{key}.{part}" for part in SAVED_PARTS)]
    saved = {name: state[name] for name in names if name in state}
    if all(is_header(name, x) for name, x in saved.items()):
        return  # another rank has it, or it is left out
    saving.join_weight(layer, saved, key.removesuffix("weight"), {}, False, [])
    text, parts = saved[key].saved()
    saving.pop_parts(state, key)
    state[key] = _as_tensor(text)
    state.update({f"{key}.{name}": part for name, part in parts.items()})


def _as_tensor(header: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8)
