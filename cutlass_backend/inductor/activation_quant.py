"""Speeds up the per-token quantisation of activations that comes before a W8A8 GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.virtualized import V

from cutlass_backend import ops
from cutlass_backend.inductor import backend_list
from cutlass_backend.inductor.cse import merge_equal_steps
from cutlass_backend.inductor.views import aten
from cutlass_backend.runtime.compressed import LARGEST_CODES

# Every op that the quantisers in weights/activations.py trace to.
_STEPS = (
    *(aten.view, aten.reshape, aten._unsafe_view, aten.clone, aten.constant_pad_nd),
    *(aten.abs, aten.amax, aten.mul, aten.clamp_min, aten.reciprocal, aten.round),
    torch.ops.prims.convert_element_type,
)
_WIDEST = 16384  # values of one token that fit in a CTA's registers, even when fused with a norm


def share_quantisers(graph: fx.Graph) -> None:
    """Lets W8A8 GEMMs with one input share its quantised copy."""
    calls: list[Any] = graph.find_nodes(op="call_function", target=ops.gemm)
    specs = [(call.args[0], ops.loads(call.args[1])) for call in calls]
    results = [tensors[index] for tensors, spec in specs if spec.operands for index in (0, 1 + spec.weight_operands)]
    merge_equal_steps(results, _STEPS)


def is_persistent(decide: Callable[..., bool], _instance: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Makes the quantising kernel a persistent reduction, which holds each token in registers.

    Above 1024 values, Inductor would loop over a token once for its largest magnitude, and then again to round it.
    """
    if decide(*args, **kwargs):
        return True
    features = args[0] if args else kwargs["features"]
    return backend_list.is_selected() and config.triton.persistent_reductions and _quantises_tokens(features)


def _quantises_tokens(features: Any) -> bool:
    from torch._inductor.runtime.hints import ReductionHint  # late, so that only this hook depends on it

    nodes: list[Any] = [each.node for each in features.scheduler_nodes()]
    return (
        any(node.get_reduction_type() == "max" for node in nodes)
        and any(node.get_dtype() in LARGEST_CODES for node in nodes)
        and features.get_reduction_hint() is ReductionHint.INNER
        and V.graph.sizevars.statically_known_leq(features.reduction_numel, _WIDEST)
    )
