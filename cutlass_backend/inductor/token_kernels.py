"""Has the kernel that quantises activations hold each token in registers.

Above 1024 values, Inductor would loop over a token once for its largest magnitude, and then again to round it.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V

from cutlass_backend.inductor import tokens
from cutlass_backend.weights.activations import LARGEST_CODES

_WIDEST = 16384  # a CTA has registers for that many values, even beside a norm's


def is_persistent(decide: Callable[..., bool], _instance: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if decide(*args, **kwargs):
        return True
    features = args[0] if args else kwargs["features"]
    return tokens.is_selected() and config.triton.persistent_reductions and _quantises_tokens(features)


def _quantises_tokens(features: SIMDKernelFeatures) -> bool:
    nodes: list[Any] = [each.node for each in features.scheduler_nodes()]
    return (
        any(node.get_reduction_type() == "max" for node in nodes)
        and any(node.get_dtype() in LARGEST_CODES for node in nodes)
        and features.get_reduction_hint() is ReductionHint.INNER
        and V.graph.sizevars.statically_known_leq(features.reduction_numel, _WIDEST)
    )
