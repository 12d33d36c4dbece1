"""One projection of every expert, as a layer whose weight is a matrix with the rows of each expert in turn.

It is saved, moved, offloaded and gathered as any converted layer is. Only its product differs, which is a grouped GEMM
on views of the parts. Pickled models name the class, so its name is a stored format.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from cutlass_backend import ops
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.spec import Problem
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.weights import activations, formats
from cutlass_backend.weights.cached_launch import GroupedLaunch
from cutlass_backend.weights.formats import W8A8, Format, Parts, Quantized
from cutlass_backend.weights.layer import EagerGemm, PackedLinear
from cutlass_backend.weights.routing import Routing

Usage = tuple[bool, bool, str | None]  # how a projection is called: whether with a bias, whether it gathers, its gate
_MAX_LAUNCHES = 4096
_launches: dict[Hashable, GroupedLaunch] = {}  # by a weight's addresses, and all else that the general path reads


class _Weight(NamedTuple):
    """A packed weight's parts, or with no format a dense tensor as "values"."""

    packing: Format | None
    parts: Parts
    is_transposed: bool = False  # dense values are [experts, K, N], and not [experts, N, K]

    def operands(self, experts: int) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, int | None]:
        """`b`, scales, points, offsets and group size for `grouped_mm`, as views with the experts first."""
        packing, parts = self.packing, self.parts
        if packing is None:
            return parts["values"] if self.is_transposed else parts["values"].mT, None, None, None, None

        def by_expert(x: Tensor | None) -> Any:
            return None if x is None else torch.unflatten(x, 1, (experts, -1)).transpose(0, 1)

        if isinstance(packing, Quantized):
            b, scales, points, offsets = packing.operands(parts)
            return by_expert(b), by_expert(scales), by_expert(points), by_expert(offsets), packing.group_size
        if not isinstance(packing, W8A8) or "metadata" in parts:
            raise UnsupportedError("experts cannot be 2:4")
        b, *_, scales = packing.operands(parts)
        return by_expert(b), by_expert(scales), None, None, packing.BLOCK


class StackedLinear(nn.Linear):
    """Until it is converted, its weight is the [experts, N, K] tensor that it was made from, and it cannot run."""

    def __init__(self, dense: Tensor, usage: Usage) -> None:
        """`usage` says only which kernels to build ahead of the first call."""
        experts, n, k = dense.shape
        nn.Module.__init__(self)
        self.num_experts, self.in_features, self.out_features, self._usage = experts, k, experts * n, usage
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
            packing = formats.from_literal(self._traced_format()[0])
        else:
            self._headers.check()
            packing = self._packing
        if input.dim() != 2 or input.shape[1] != packing.k:
            raise SpecError(f"the input must be [rows, {packing.k}] for these experts, not {list(input.shape)}")
        if ops.is_transformed():
            raise UnsupportedError("quantised experts do not run under torch.func or forward-mode autograd")
        if torch.is_autocast_enabled(device_type := "cuda" if input.is_cuda else "cpu"):
            input = ops.autocast(input, device_type)

        parts = self._parts()
        if formats.is_distributed(parts["codes"]):
            raise UnsupportedError("quantised experts cannot run on DTensors; only FSDP2 can shard them")
        if torch.is_grad_enabled() and input.requires_grad:
            assert bias is None and not gathers and gate is None
            return _differentiable(
                input, *routing, self._literals[1:], self._part_names, self._argument, *parts.values()
            )
        return _multiply(_Weight(packing, parts), input, routing, bias, gathers, gate)

    def eager_gemm(self) -> EagerGemm | None:
        assert isinstance(self, PackedLinear)
        if (dtype := self._dtype_on_gpu()) is None:
            return None
        shape = self.num_experts, self.out_features // self.num_experts, self.in_features
        return _eager_gemm(_Weight(self._packing, self._parts()), shape, dtype, self._usage)

    def extra_repr(self) -> str:
        n = self.out_features // self.num_experts
        return f"num_experts={self.num_experts}, in_features={self.in_features}, out_features={n}"


def multiply_dense(
    values: Tensor,
    is_transposed: bool,
    x: Tensor,
    routing: Routing,
    bias: Tensor | None,
    gathers: bool,
    gate: str | None,
) -> Tensor:
    """What a `StackedLinear` computes, for a tensor that is [experts, N, K], or if it is transposed [experts, K, N]."""
    return _multiply(_Weight(None, {"values": values}, is_transposed), x, routing, bias, gathers, gate)


def dense_gemm(values: Tensor, usage: Usage) -> EagerGemm:
    return _eager_gemm(_Weight(None, {"values": values}), values.shape, values.dtype, usage)


def _multiply(
    weight: _Weight, x: Tensor, routing: Routing, bias: Tensor | None, gathers: bool, gate: str | None
) -> Tensor:
    """Skips torch's dispatcher unless something needs to see the op, and the checks once a like call has passed."""
    ends, dtype = routing.ends, x.dtype
    a, indices, a_scales = _rows(weight, x, routing, gathers)
    stored = [*weight.parts.values()] if bias is None else [*weight.parts.values(), bias]
    if ops.is_observed(a, bias) or a.is_cpu or dtype == torch.float64 or not all(map(_has_address, stored)):
        return cast(Tensor, ops.grouped_mm(*_arguments(weight, a, ends, indices, a_scales, bias, gate, dtype)))

    varying = [each for each in (a, ends, indices, a_scales) if each is not None]
    storage = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in stored]
    key = weight.packing, weight.is_transposed, *storage, a.get_device(), a.shape[1], dtype, indices is None, gate
    is_usual = a.is_contiguous() and a.data_ptr() % ALIGNMENT_BYTES == 0 and ends.get_device() == a.get_device()
    launch = _launches.get(key) if is_usual else None
    if launch and (out := launch(varying, routing.tokens.shape[0])) is not None:
        return out

    call = ops.grouped_call(*_arguments(weight, a, ends, indices, a_scales, bias, gate, dtype))
    out = ops.run(ops.describe_gemm, call.tensors, call.spec)
    if is_usual and (launcher := ops.launcher_of(ops.describe_gemm, call.tensors, call.spec)):
        if len(_launches) >= _MAX_LAUNCHES:
            _launches.clear()
        _launches[key] = GroupedLaunch(launcher, call.tensors, varying, out)
    return out


def _has_address(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter)


def _rows(weight: _Weight, x: Tensor, routing: Routing, gathers: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`a`, its indices and its scales, for `grouped_mm`."""
    if "order" in weight.parts:  # each row's columns go in its own expert's order
        columns = weight.parts["order"].long().expand(routing.ends.shape[0], -1)[routing.experts()]
        return (x[routing.tokens] if gathers else x).gather(1, columns), None, None
    indices = routing.tokens if gathers else None
    if isinstance(weight.packing, W8A8):
        a, a_scales = activations.quantize_padded(x, weight.parts["codes"].dtype, weight.packing.BLOCK)
        return a, indices, a_scales
    return x, indices, None


def _arguments(
    weight: _Weight,
    a: Tensor,
    ends: Tensor,
    indices: Tensor | None,
    a_scales: Tensor | None,
    bias: Tensor | None,
    gate: str | None,
    dtype: torch.dtype,
) -> tuple[Any, ...]:
    """Those of `grouped_mm`."""
    b, scales, points, offsets, size = weight.operands(ends.shape[0])
    return a, b, ends, indices, scales, points, offsets, a_scales, bias, size, gate, gate is not None, None, None, dtype


def _eager_gemm(weight: _Weight, shape: tuple[int, ...], dtype: torch.dtype, usage: Usage) -> EagerGemm:
    """Describes a call with no rows, which launches nothing."""
    (experts, n, k), (has_bias, gathers, gate), like = shape, usage, next(iter(weight.parts.values()))
    ends, none = like.new_empty(experts, dtype=torch.int32), like.new_empty(0, dtype=torch.int32)
    a, indices, a_scales = _rows(weight, like.new_empty((0, k), dtype=dtype), Routing(ends, none, none), gathers)
    bias = like.new_empty((experts, n), dtype=dtype) if has_bias else None
    call = ops.grouped_call(*_arguments(weight, a, ends, indices, a_scales, bias, gate, dtype))
    return ops.loads(call.spec), Problem(1, n // 2 if gate else n, a.shape[1], experts), like.device


class _Differentiable(torch.autograd.Function):
    """The input's gradient is its product with the dense weights, and passes straight through any rounding of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, tokens: Tensor, rows: Tensor, *packed: Any) -> Tensor:
        literal, names, ctx.format, *parts = packed
        ctx.save_for_backward(ends, *parts)
        weight = _Weight(formats.from_literal(literal), dict(zip(names, parts, strict=True)))
        return _multiply(weight, x.detach(), Routing(ends, tokens, rows), None, False, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, *parts = ctx.saved_tensors
        dense = formats.packed_to_dense(parts, ctx.format, grad.dtype).contiguous()
        by_expert = torch.unflatten(dense, 0, (ends.shape[0], -1))
        return ops.grouped_mm(grad.contiguous(), by_expert, ends), *[None] * (6 + len(parts))


_differentiable: Callable[..., Tensor] = _Differentiable.apply
