"""Reads a GEMM of the graph after autograd as a spec, without changing the graph or adding a guard."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn.functional import ScalingType

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import site, specs, traced
from cutlass_backend.inductor.views import View
from cutlass_backend.ops import gemm, loads
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import GemmSpec, Layout, Problem

aten = torch.ops.aten
Reading = tuple[GemmSpec, list[Node]]


class TracedGemm(NamedTuple):
    """The epilogue is the op's own scales, bias, alpha and beta. Its inputs have any shape that broadcasts."""

    spec: GemmSpec
    problem: Problem  # at the hints
    operands: list[View]  # in our order


def read_gemm(node: Node) -> TracedGemm:
    """Of a call to one of `GEMMS`. Raises UnsupportedError with the reason."""
    spec, (a, b, *inputs) = _READERS[node.target](node)
    problem = specs.problem_of(_matrix(a), _matrix(b))
    return TracedGemm(spec, problem, [View(a), View(b), *map(View, inputs)])


def factors(node: Node) -> tuple[torch.Tensor, torch.Tensor]:
    """The traced `a` and `b`, whether or not we can multiply them. Raises UnsupportedError for any other op."""
    if node.target not in _READERS:
        raise UnsupportedError(f"{node.target} is not a plain product")
    if node.target is gemm:
        a, b = map(traced.value, _arguments(node)["tensors"][:2])
        return a, b
    has_bias = node.target in (aten.addmm.default, aten.baddbmm.default)
    a, b = map(traced.value, list(_arguments(node).values())[has_bias : has_bias + 2])
    return a, b


def check_scale_result(node: Node) -> None:
    if node.target is aten._scaled_mm.default and _arguments(node)["scale_result"] is not None:
        raise UnsupportedError("our kernels do not apply scale_result")


def _read_product(node: Node) -> Reading:
    *bias, a, b = (x for x in _arguments(node).values() if isinstance(x, Node) and torch.is_tensor(traced.value(x)))
    factors: dict[str, Any] = {name: node.kwargs.get(name, 1) for name in ("alpha", "beta")}
    spec = specs.product(*map(_matrix, [a, b, *bias]), out_dtype=traced.value(node).dtype, **factors)
    return spec, [a, b, *bias[: len(spec.epilogue.inputs)]]


def _read_scaled_mm(node: Node) -> Reading:
    check_scale_result(node)
    given = _arguments(node)
    return _read_scaled(node, given["scale_a"], given["scale_b"])


def _read_scaled_mm_v2(node: Node) -> Reading:
    given = _arguments(node)
    recipes = [[ScalingType.TensorWise.value], [ScalingType.RowWise.value]]
    if any(list(given[f"recipe_{x}"]) not in recipes or any(given[f"swizzle_{x}"]) for x in "ab"):
        raise UnsupportedError("it has block scales; ours are for the whole tensor or for each row")
    if list(given["contraction_dim"]) not in ([], [1, 0], [-1, -2]):
        raise UnsupportedError("it contracts other dimensions than a matmul does")
    return _read_scaled(node, *given["scale_a"], *given["scale_b"])


def _read_scaled(node: Node, *scales: Node) -> Reading:
    given = _arguments(node)
    operands = [given["self"], given["mat2"], *scales, *filter(None, [given["bias"]])]
    out_dtype, is_fast = traced.value(node).dtype, given["use_fast_accum"]
    return specs.scaled_product(*map(_matrix, operands), out_dtype=out_dtype, use_fast_accum=is_fast), operands


def _read_packed(node: Any) -> Reading:
    """The op names its spec. Only the layout of `b` is read, since activations and scales can be copied."""
    tensors, spec = node.args[0], loads(node.args[1])
    a, b = map(traced.value, tensors[:2])
    if not spec.operands:
        traced.check_activations(a)
        spec = spec.replace(b_layout=traced.read_layout("b", b, Layout.COLUMN))
    site.check_served(spec, specs.problem_of(*map(_matrix, tensors[:2])), gpu_of(a.device))
    return spec, tensors


def _arguments(node: Any) -> dict[str, Any]:
    """By their names in the op's schema, and in its order."""
    defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def _matrix(node: Node) -> specs.Matrix:
    return traced.matrix(traced.value(node))


_PRODUCTS = [aten.mm.default, aten.mm.dtype, aten.addmm.default, aten._int_mm.default]
_BATCHED_PRODUCTS = [aten.bmm.default, aten.bmm.dtype, aten.baddbmm.default]
_READERS: dict[Any, Callable[[Node], Reading]] = {
    **dict.fromkeys(_PRODUCTS + _BATCHED_PRODUCTS, _read_product),
    aten._scaled_mm.default: _read_scaled_mm,
    aten._scaled_mm_v2.default: _read_scaled_mm_v2,
    gemm: _read_packed,
}
GEMMS = list(_READERS)
