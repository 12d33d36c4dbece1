"""One projection of every expert, as a layer whose weight is a matrix with the rows of each expert in turn.

It is saved, moved, offloaded and gathered as any converted layer is. Only its product differs, which is a grouped GEMM
on views of the parts. Pickled models name the class, so its name is a stored format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from cutlass_backend import ops
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.weights import activations
from cutlass_backend.weights.formats import (
    W8A8,
    Format,
    Parts,
    Quantized,
    from_literal,
    is_distributed,
    is_observed,
    is_transformed,
)
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.routing import Routing


class Operands(NamedTuple):
    """The arguments of `grouped_mm` that belong to a weight. Each tensor has the experts as its first dimension."""

    b: Tensor
    scales: Tensor | None = None
    points: Tensor | None = None
    offsets: Tensor | None = None
    group_size: int | None = None


class StackedLinear(nn.Linear):
    """Until it is converted, its weight is the [experts, N, K] tensor that it was made from, and it cannot run."""

    def __init__(self, dense: Tensor) -> None:
        experts, n, k = dense.shape
        nn.Module.__init__(self)
        self.num_experts, self.in_features, self.out_features = experts, k, experts * n
        self._parameters.update(weight=nn.Parameter(dense, requires_grad=False), bias=None)

    def forward(  # type: ignore[override]
        self, input: Tensor, routing: Routing, bias: Tensor | None, gathers: bool, gate: str | None
    ) -> Tensor:
        """A row for each sorted pair. `input` has those too, or if it `gathers`, a row for each token.

        With a `gate`, that activation of each expert's first half of channels multiplies its second half.
        Only a call with none of the last three has a gradient.
        """
        if not isinstance(self, PackedLinear):
            raise UnsupportedError("converted experts cannot take a dense weight; call dequantize_ on their module")
        if torch.compiler.is_dynamo_compiling():
            literal = self._traced_format()[0]
            packing = from_literal(literal)
        else:
            self._headers.check()
            literal, packing = self._literals[1:], self._packing
        if input.dim() != 2 or input.shape[1] != packing.k:
            raise SpecError(f"the input must be [rows, {packing.k}] for these experts, not {list(input.shape)}")
        if is_transformed():
            raise UnsupportedError("quantised experts do not run under torch.func or forward-mode autograd")
        if torch.is_autocast_enabled(device_type := "cuda" if input.is_cuda else "cpu"):
            input = ops.autocast(input, device_type)

        parts = self._parts()
        if is_distributed(parts["codes"]):
            raise UnsupportedError("quantised experts cannot run on DTensors; only FSDP2 can shard them")
        if torch.is_grad_enabled() and input.requires_grad:
            assert bias is None and not gathers and gate is None
            return _differentiable(input, *routing, literal, self._part_names, *parts.values())
        return _multiply(packing, parts, input, routing, bias, gathers, gate)

    def extra_repr(self) -> str:
        n = self.out_features // self.num_experts
        return f"num_experts={self.num_experts}, in_features={self.in_features}, out_features={n}"


def multiply_dense(
    weight: Tensor, x: Tensor, routing: Routing, bias: Tensor | None, gathers: bool, gate: str | None
) -> Tensor:
    """What a `StackedLinear` computes, for an [experts, N, K] tensor."""
    return _grouped_mm(x, None, Operands(weight.mT), routing, bias, gathers, gate, x.dtype)


def operands(packing: Format, parts: Parts, experts: int) -> Operands:
    def by_expert(x: Tensor | None) -> Any:
        return None if x is None else x.unflatten(1, (experts, -1)).transpose(0, 1)

    if isinstance(packing, Quantized):
        b, scales, points, offsets = packing.operands(parts)
        return Operands(by_expert(b), by_expert(scales), by_expert(points), by_expert(offsets), packing.group_size)
    if not isinstance(packing, W8A8) or "metadata" in parts:
        raise UnsupportedError("experts cannot be 2:4")
    b, *_, scales = packing.operands(parts)
    return Operands(by_expert(b), by_expert(scales), group_size=packing.BLOCK)


def _multiply(
    packing: Format, parts: Parts, x: Tensor, routing: Routing, bias: Tensor | None, gathers: bool, gate: str | None
) -> Tensor:
    experts, dtype, a_scales = routing.ends.shape[0], x.dtype, None
    if "order" in parts:  # each row's columns go in its own expert's order
        columns = parts["order"].long().expand(experts, -1)[routing.experts()]
        x, gathers = (x[routing.tokens] if gathers else x).gather(1, columns), False
    if isinstance(packing, W8A8):
        x, a_scales = activations.quantize_padded(x, parts["codes"].dtype, packing.BLOCK)
    return _grouped_mm(x, a_scales, operands(packing, parts, experts), routing, bias, gathers, gate, dtype)


def _grouped_mm(
    a: Tensor,
    a_scales: Tensor | None,
    weight: Operands,
    routing: Routing,
    bias: Tensor | None,
    gathers: bool,
    gate: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """Skips torch's dispatcher, which costs more than a launch, unless something needs to see the op."""
    b, scales, points, offsets, group_size = weight
    tensors = a, b, routing.ends, routing.tokens if gathers else None, scales, points, offsets, a_scales, bias
    options = group_size, gate, gate is not None, None, None, dtype
    if is_observed(a, bias) or type(b) is not Tensor or dtype == torch.float64:
        return cast(Tensor, ops.grouped_mm(*tensors, *options))
    call = ops.grouped_call(*tensors, *options)
    return ops.run(ops.describe_gemm, call.tensors, call.spec)


class _Differentiable(torch.autograd.Function):
    """The input's gradient is its product with the dense weights, and passes straight through any rounding of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, tokens: Tensor, rows: Tensor, *weight: Any) -> Tensor:
        ctx.literal, ctx.names, *parts = weight
        ctx.save_for_backward(ends, *parts)
        named = dict(zip(ctx.names, parts, strict=True))
        return _multiply(from_literal(ctx.literal), named, x.detach(), Routing(ends, tokens, rows), None, False, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, *parts = ctx.saved_tensors
        dense = torch.ops.cutlass_backend.dequantize(parts, " ".join(ctx.names), grad.dtype, *ctx.literal)
        by_expert = dense.contiguous().unflatten(0, (ends.shape[0], -1))
        return ops.grouped_mm(grad.contiguous(), by_expert, ends), *[None] * (5 + len(parts))


_differentiable: Callable[..., Tensor] = _Differentiable.apply


def _dequantize(parts: list[Tensor], names: str, dtype: torch.dtype, *literal: int | None) -> Tensor:
    return from_literal(literal).to_dense(dict(zip(names.split(), parts, strict=True)), dtype)


# Dynamo cannot trace a format's `to_dense`. It sees this op, and Inductor the steps that it decomposes to.
torch.library.define(
    "cutlass_backend::dequantize",
    "(Tensor[] parts, str names, ScalarType dtype, int format, int n, int k, int? group_size=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl("cutlass_backend::dequantize", "CompositeImplicitAutograd", _dequantize)
