"""Keeps our ops, which are written in Python, out of AOTInductor's packages, which must run without Python.

A GEMM that our kernels win is C++ already. Any op of ours that still reaches lowering is lowered as plain torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.pattern_matcher import CallFunctionVarArgs, fwd_only
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.utils._pytree import tree_leaves, tree_map_only

from cutlass_backend import log, ops
from cutlass_backend.inductor import backend_list
from cutlass_backend.inductor.fused_op import fused_gemm
from cutlass_backend.inductor.passes import register_pass
from cutlass_backend.inductor.unfused import inline
from cutlass_backend.inductor.views import aten, value
from cutlass_backend.runtime import fallback
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.weights import activations, routing


@contextmanager
def our_ops_in_torch() -> Iterator[None]:
    """Replaces their lowerings for one compile."""
    _install()
    functions: dict[Any, Callable[..., Any]] = {
        ops.gemm: _gemm,
        torch.ops.cutlass_backend.opaque_to_fp8.default: activations.to_fp8,
        torch.ops.cutlass_backend.route.default: routing.route_in_torch,
    }
    before = {op: lowerings[op] for op in functions if op in lowerings}
    lowerings.update({op: partial(_lower, function) for op, function in functions.items()})
    try:
        yield
    finally:
        for op in functions:
            del lowerings[op]
        lowerings.update(before)


def _lower(function: Callable[..., Any], *args: Any) -> Any:
    inputs = [x for x in tree_leaves(args) if isinstance(x, ir.IRNode)]

    def traced(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        return tree_leaves(function(*tree_map_only(ir.IRNode, lambda _: next(given), args)))

    with V.fake_mode:
        module = fwd_only(torch.func.functionalize(traced), list(map(ir.ir_node_to_tensor, inputs)))
    _leave_fp8_casts_to_aten(module.graph)
    results = inline(module, inputs, "cutlass_backend")
    return results if len(results) > 1 else results[0]


def _gemm(tensors: list[torch.Tensor], text: str) -> torch.Tensor:
    spec = ops.loads(text)
    message = f"in this AOTInductor package, {fallback.describe(spec)} at every call"
    log.info(message)
    log.warn_once(
        f"{message}, which is slow. Our kernels need a GPU, and {backend_list.PLUGIN} among the backends",
        topic=__name__,
    )
    return fallback.compute(spec, *tensors, dtype=torch_dtype(spec.out_dtype))


@cache
def _install() -> None:
    register_pass(_leave_our_fp8_casts_to_aten, when=lambda: bool(V.aot_compilation))


def _leave_our_fp8_casts_to_aten(graph: Graph) -> None:
    if any(graph.find_nodes(op="call_function", target=op) for op in (ops.gemm, fused_gemm)):
        _leave_fp8_casts_to_aten(graph)


def _leave_fp8_casts_to_aten(graph: Graph) -> None:
    """Triton has no FP8 before sm89, nor have torch 2.11's packages for a CPU.

    Each cast becomes a copy, since torch 2.11 misreads a dtype among the arguments of a fallback op.
    """
    for cast in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        source, result = cast.args[0], value(cast)
        if torch.float8_e4m3fn in (value(source).dtype, result.dtype) and _lacks_fp8(result.device):
            match: Any = CallFunctionVarArgs(cast.target).match(cast)
            match.replace_by_example(partial(_copy_as, result.dtype), [source], run_functional_passes=False)
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        if torch.float8_e4m3fn in (value(x).dtype for x in copy.all_input_nodes) and _lacks_fp8(value(copy).device):
            copy.meta["should_fallback"] = True


def _lacks_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or activations.triton_lacks_fp8(device)


def _copy_as(dtype: torch.dtype, x: torch.Tensor) -> Any:
    return aten.copy.default(torch.empty_like(x, dtype=dtype), x)
