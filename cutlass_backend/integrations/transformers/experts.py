"""`experts_implementation="cutlass"`: a routing kernel, two grouped GEMMs and a weighted sum.

Dynamo traces all of this, and eager decoding is bound by the time spent here.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from cutlass_backend.errors import SpecError
from cutlass_backend.ops import is_transformed
from cutlass_backend.weights import stacked
from cutlass_backend.weights.experts import by_channel, fusable_gate
from cutlass_backend.weights.routing import Routing, combine, route


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """transformers calls this for the `forward` of an experts module. Raises SpecError."""
    if hidden_states.dim() != 2 or top_k_index.shape[:1] != hidden_states.shape[:1]:
        shapes = f"{list(hidden_states.shape)} and {list(top_k_index.shape)}"
        raise SpecError(f"experts take [tokens, hidden size] with ids of [tokens, top_k], not {shapes}")
    first, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    first_bias, down_bias = None, None
    if module.has_bias:
        first_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        down_bias = module.down_proj_bias

    routing = route(top_k_index, down.shape[0] if isinstance(down, Tensor) else down.num_experts)
    gate = (
        None if _needs_gradient(first, hidden_states, first_bias) else fusable_gate(module, isinstance(first, Tensor))
    )
    inner = _project(module, first, hidden_states, routing, first_bias, True, gate)
    if gate is None:
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    results = _project(module, down, inner, routing, down_bias, False, None)
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(routing.keep_routed(results), routing.experts())
    return combine(results, routing.rows, top_k_weights, hidden_states.dtype)


def _needs_gradient(weight: object, x: Tensor, bias: Tensor | None) -> bool:
    """Our op has no rule for forward-mode autograd, and would silently drop a tangent."""
    is_trained = (bias is not None and bias.requires_grad) or (isinstance(weight, Tensor) and weight.requires_grad)
    return (torch.is_grad_enabled() and (x.requires_grad or is_trained)) or is_transformed()


def _project(
    module: Any, weight: Any, x: Tensor, routing: Routing, bias: Tensor | None, gathers: bool, gate: str | None
) -> Tensor:
    """`weight` is a parameter or a converted layer. `x` has a row for each token if it `gathers`, or for each pair."""
    is_dense = isinstance(weight, Tensor)
    if is_dense and x.dtype != weight.dtype:
        x = x.to(weight.dtype)  # as transformers' own implementations do, for autocast
    if not _needs_gradient(weight, x, bias):
        if is_dense:
            return stacked.multiply_dense(weight, module.is_transposed, x, routing, bias, gathers, gate)
        converted: Tensor = weight(x, routing, bias, gathers, gate)
        return converted

    rows = routing.keep_routed(x[routing.tokens] if gathers else x)
    if is_dense:
        out = moe._grouped_mm(rows, by_channel(module, weight).mT, routing.ends)
    else:
        out = weight(rows, routing, None, False, None)
    return routing.keep_routed(out if bias is None else out + bias[routing.experts()].to(out.dtype))
