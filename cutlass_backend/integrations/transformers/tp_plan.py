"""Lets transformers' `apply_tensor_parallelism` shard a model that is already converted.

Its styles cut one parameter at a time, and would cut scales and metadata along the wrong axis.
"""

import re
import sys
import traceback
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from torch import nn

from cutlass_backend.errors import WeightError
from cutlass_backend.inductor import compat
from cutlass_backend.weights import naming
from cutlass_backend.weights.layer import PackedLinear, saved_name
from cutlass_backend.weights.stacked import StackedLinear

_STYLES = "transformers.distributed.tensor_parallel"
_APPLYING = ("apply_tensor_parallelism", "apply_expert_parallelism")
_CHECKED = "cutlass_backend has checked the plan"
_HOOK = compat.Hook(
    "transformers",
    "integrations.transformers.tp_plan",
    wraps={
        f"{_STYLES}:ColwiseParallel.validate_param(module, param, mesh)": "validate",
        f"{_STYLES}:ParallelInterface.__getitem__": "check_plan",
        **{
            f"{_STYLES}:{style}Parallel.shard_param(module, param, mesh)": "shard"
            for style in ("Colwise", "Rowwise", "PackedColwise", "PackedRowwise")
        },
    },
    loss="apply_tensor_parallelism cannot shard layers that are already quantised or 2:4",
)


def install(_module: ModuleType) -> None:
    compat.apply(_HOOK)


def check_plan(original: Callable[..., object], _styles: object, args: Any, kwargs: Any) -> object:
    """Refuses a plan that shards converted experts, before it has changed any layer.

    Users hold transformers' own functions, since they imported them by name. Each looks up a style before it applies
    one, so the first look-up reads the whole plan from that function's frame, and marks it as checked.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in _APPLYING and not (given := frame.f_locals).get(_CHECKED) and "model" in given:
            given[_CHECKED] = True
            _refuse_experts(given["model"], given.get("tp_plan") or given.get("plan") or given["model"].tp_plan)
    return original(*args, **kwargs)


def _refuse_experts(model: nn.Module, plan: Collection[str]) -> None:
    from cutlass_backend.weights import sharding

    for name, layer in model.named_modules():
        paths = [name, name.rpartition(".")[0], *(f"{name}.{part}" for part in layer._parameters)]
        if isinstance(layer, StackedLinear) and any(x in plan or re.sub(r"\.\d+", ".*", x) in plan for x in paths):
            with naming(name):
                sharding.refuse_experts(layer)


def validate(original: Callable[..., None], _style: object, args: Any, kwargs: Any) -> None:
    """Only the codes or kept values have a row for each output channel, as the dense weight does."""
    layer, name, *_ = args
    if saved_name(layer, name) in (name, "weight.codes", "weight.values"):
        original(*args, **kwargs)


def shard(original: Callable[..., None], style: object, args: Any, kwargs: Any) -> None:
    """The first of a converted layer's parameters shards them all."""
    from transformers.distributed.tensor_parallel import ColwiseParallel, RowwiseParallel

    from cutlass_backend.weights import sharding

    layer, name, mesh, *_ = args
    if not isinstance(layer, PackedLinear) or name == "bias":
        original(*args, **kwargs)
    elif not isinstance(style, ColwiseParallel | RowwiseParallel):
        raise WeightError(f"{type(style).__name__} cannot shard a quantised or 2:4 layer; leave it out with filter_fn")
    elif layer._shard is None:
        sharding.shard_(layer, mesh, int(isinstance(style, RowwiseParallel)))
