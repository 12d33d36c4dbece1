"""Lets transformers' `apply_tensor_parallelism` shard a model that is already converted.

Its styles cut one parameter at a time, and would cut scales and metadata along the wrong axis.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cutlass_backend.errors import WeightError
from cutlass_backend.inductor import compat
from cutlass_backend.weights.layer import PackedLinear, saved_name

_STYLES = "transformers.distributed.tensor_parallel"
_HOOK = compat.Hook(
    "transformers",
    "integrations.transformers.tp_plan",
    wraps={
        f"{_STYLES}:ColwiseParallel.validate_param(module, param, mesh)": "validate",
        **{
            f"{_STYLES}:{style}Parallel.shard_param(module, param, mesh)": "shard"
            for style in ("Colwise", "Rowwise", "PackedColwise", "PackedRowwise")
        },
    },
    loss="apply_tensor_parallelism cannot shard layers that are already quantised or 2:4",
)


def install(_module: ModuleType) -> None:
    compat.apply(_HOOK)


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
