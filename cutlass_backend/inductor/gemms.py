"""Reads a GEMM of the graph after autograd as a spec, without changing the graph or adding a guard."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn.functional import ScalingType

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import site, specs, traced
from cutlass_backend.inductor.views import View
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import dtype_of, weight_type_of
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.weights.scaled_op import scaled_mm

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


def _read_packed(node: Node) -> Reading:
    """The op's contract fixes the layouts."""
    given = _arguments(node)
    a, b = _matrix(given["a"]), _matrix(given["b"])
    metadata, inputs = (list(filter(None, map(given.get, x))) for x in (["metadata"], ["a_scales", "b_scales", "bias"]))
    spec = GemmSpec(
        dtype_of(given["out_dtype"]),
        epilogue=specs.scaled_epilogue(a.device, *map(_matrix, inputs)),
        operands=weight_type_of(a.dtype),
        sparse=bool(metadata),
    )
    site.check_served(spec, specs.problem_of(a, b), gpu_of(a.device))
    return spec, [given["a"], given["b"], *metadata, *inputs]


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
    scaled_mm: _read_packed,
}
GEMMS = list(_READERS)
