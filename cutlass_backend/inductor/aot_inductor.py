"""Keeps our ops, which are written in Python, out of AOTInductor's packages, which must run without Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import CallFunctionVarArgs
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph

from cutlass_backend import log, ops
from cutlass_backend.inductor.passes import register_pass
from cutlass_backend.inductor.views import aten, value
from cutlass_backend.runtime import fallback
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.weights import activations

Decompositions = dict[Any, Callable[..., Any]]
_held_our_op = ContextVar("held_our_op", default=False)  # whether the graph being compiled had `ops.gemm`


@contextmanager
def decompositions(given: Decompositions | None) -> Iterator[Decompositions]:
    """The decompositions for one compile: the caller's or Inductor's, plus each of our ops in plain torch."""
    before = _held_our_op.set(False)
    try:
        yield {
            **(select_decomp_table() if given is None else given),
            ops.gemm: _in_torch,
            torch.ops.cutlass_backend.opaque_to_fp8.default: activations.to_fp8,
        }
    finally:
        _held_our_op.reset(before)


def _in_torch(tensors: list[torch.Tensor], text: str) -> Any:
    spec = ops.loads(text)
    message = f"in an AOTInductor package, which cannot call our kernels, {fallback.describe(spec)} at every call"
    log.info(message)
    log.warn_once(f"{message}; torch.compile is much faster for such layers", topic=__name__)
    _install()
    _held_our_op.set(True)
    compute = partial(fallback.compute, spec, dtype=torch_dtype(spec.out_dtype))
    return dispatch_functionalize(compute, FunctionalTensorMode())(*tensors)  # the fallback has in-place ops


@cache
def _install() -> None:
    register_pass(_leave_fp8_casts_to_aten, when=_held_our_op.get)


def _leave_fp8_casts_to_aten(graph: Graph) -> None:
    """Leaves FP8 casts to ATen. Triton has no FP8 before sm89, nor have torch 2.11's packages for a CPU.

    Each cast becomes a copy, since torch 2.11 misreads a dtype among the arguments of a fallback op.
    """
    for cast in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        source, result = cast.args[0], value(cast)
        is_fp8 = torch.float8_e4m3fn in (value(source).dtype, result.dtype)
        if is_fp8 and (result.is_cpu or activations.triton_lacks_fp8(result.device)):
            match: Any = CallFunctionVarArgs(cast.target).match(cast)
            match.replace_by_example(partial(_copy_as, result.dtype), [source], run_functional_passes=False)
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        if torch.float8_e4m3fn in (value(x).dtype for x in copy.all_input_nodes):
            copy.meta["should_fallback"] = True


def _copy_as(dtype: torch.dtype, x: torch.Tensor) -> Any:
    return aten.copy.default(torch.empty_like(x, dtype=dtype), x)
