"""Where torch lets fp32 operands be rounded to TF32. `allow_tf32` and its like set the values that are read here."""

import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import utils

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import backend_list, compat

_CUDNN: Any = torch.backends.cudnn
_CONVOLUTION = re.compile(r"conv(\dd|olution)", re.IGNORECASE)


def install() -> None:
    if not hasattr(utils, "fp32_matmul_precision_key"):  # releases that have it no longer read the legacy setting
        compat.apply(compat.MATMUL_PRECISION)


def legacy_matmul_precision(read: Callable[..., str], _instance: Any, _args: Any, _kwargs: Any) -> str:
    """Inductor keys its timings by this setting, which torch refuses to give once `fp32_precision` has been set."""
    try:
        return read()
    except RuntimeError:
        if not backend_list.is_selected():
            raise
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def allows_tf32(is_convolution: bool = False) -> bool:
    backend = _CUDNN.conv if is_convolution else torch.backends.cuda.matmul
    return backend.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def check_matmul(dtype: torch.dtype) -> None:
    if dtype == torch.float32 and not allows_tf32():
        raise UnsupportedError("the operands are fp32, and torch does not allow TF32 in matmuls")


def check_convolution(dtype: torch.dtype) -> None:
    if dtype != torch.float32 or backend_list.allows_tf32_convolutions():
        return
    if not allows_tf32(is_convolution=True):
        raise UnsupportedError("the operands are fp32, and torch does not allow TF32 in convolutions")
    check_matmul(dtype)
    raise UnsupportedError("the operands are fp32, and this graph would not recompile if cuDNN's TF32 setting changed")


def guard_convolutions(graph: torch.nn.Module) -> bool:
    """Whether a graph's fp32 convolutions may become TF32 GEMMs. If so, guards on cuDNN's TF32 setting.

    cuDNN reads that setting at each call, so Dynamo has no guard of its own for it. The guard is added before any
    cache is asked, so that cached graphs have it too.
    """
    if not (allows_tf32() and allows_tf32(is_convolution=True) and _has_convolution(graph)):
        return False
    if not compat.apply(compat.CONVOLUTION_PRECISION):
        return False
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import Guard, TracingContext

    context = TracingContext.try_get()
    if not (context and context.guards_context.dynamo_guards):  # as in standalone_compile, where none are checked
        return False
    install_guard(Guard(GlobalStateSource(), _build_guard))
    return True


def _has_convolution(graph: torch.nn.Module) -> bool:
    modules = list(graph.modules())
    nodes = [node for each in modules if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]
    names = [*(type(each).__name__ for each in modules), *(str(x.target) for x in nodes if x.op == "call_function")]
    return any(map(_CONVOLUTION.search, names))


def _build_guard(builder: Any, _guard: Any) -> None:
    code = ["cudnn.conv.fp32_precision == 'tf32'"]
    builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={"cudnn": _CUDNN})
