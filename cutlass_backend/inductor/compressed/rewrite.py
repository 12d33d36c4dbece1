"""Replaces each product that we can run with the op that `lowering` races. The others stay as they are."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import wrapt
from torch._inductor import config
from torch._inductor.fx_passes import pad_mm
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import patterns, tokens, traced
from cutlass_backend.inductor.compressed import lowering
from cutlass_backend.inductor.compressed.product import GEMMS, SPARSE_GEMMS, Product, is_compressed, read_product
from cutlass_backend.inductor.views import add_call, aten
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import GemmSpec

_INHERITED_META = ("stack_trace", "nn_module_stack", "original_aten", "custom")


@cache
def install() -> None:
    patterns.register(CallFunctionVarArgs(GEMMS), _is_candidate, _rewrite)
    wrapt.wrap_function_wrapper(pad_mm, "should_pad", _should_pad)


def _is_candidate(match: Match) -> bool:
    return tokens.is_selected() and is_compressed(match.output_node())


def _rewrite(match: Match, *_args: Any, **_kwargs: Any) -> None:
    gemm: Any = match.output_node()
    try:
        product = read_product(gemm)
        spec = product.spec()
    except UnsupportedError as reason:
        operands = [traced.value(node) for node in gemm.all_input_nodes]
        name = gemm.target.overloadpacket.__name__
        traced.log_declined(name if gemm.target in SPARSE_GEMMS else f"quantised {name}", operands, reason)
        return
    a = product.a.value
    if not has_free_symbols(a.shape[:-1]) and not config.deterministic:  # so that all the graph's builds overlap
        families.start_builds(families.candidates(spec, product.problem, gpu_of(a.device)))
    _replace(gemm, product, spec)


def _replace(gemm: Node, product: Product, spec: GemmSpec) -> None:
    graph = gemm.graph
    with graph.inserting_before(product.result):
        a, b, *inputs = (view.add_to(graph) for view in (product.a, product.b, *product.inputs))
        description = json.dumps(spec.to_json()), product.origin.value, product.was_column_major
        node = add_call(graph, lowering.raced_mm, a, b, inputs, *description)
        node.meta.update({key: gemm.meta[key] for key in _INHERITED_META if key in gemm.meta})
        if product.shape is not None:
            node = add_call(graph, aten.reshape.default, node, product.shape)
        if product.is_transposed:
            node = add_call(graph, aten.permute.default, node, [1, 0])
    product.result.replace_all_uses_with(node)
    _erase_with_unused_inputs(product.result)


def _erase_with_unused_inputs(node: Node) -> None:
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        if operand.op == "call_function" and not operand.users and not operand._erased:
            _erase_with_unused_inputs(operand)


def _should_pad(should_pad: Callable[..., bool], _instance: None, args: Any, kwargs: dict[str, Any]) -> bool:
    """Padding for cuBLAS comes before our pattern, and would hide the codes behind a dequantised copy."""
    match = args[0]
    return not (_is_candidate(match) and _is_ours(match.output_node())) and should_pad(*args, **kwargs)


def _is_ours(gemm: Node) -> bool:
    try:
        read_product(gemm).spec()
    except UnsupportedError:
        return False
    return True
