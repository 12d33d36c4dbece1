"""Wraps `compile_fx`, through which every Inductor compile passes.

Other modules are imported late: `install` runs while Inductor is still importing itself, and a compile that did not
select us must not depend on them.
"""

import gc
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cutlass_backend.inductor import compat

_OPS_MODULE = "cutlass_backend.ops"  # until this module is loaded, no graph can hold an op of ours


def install(_compile_fx_module: ModuleType) -> None:
    compat.apply(compat.ENTRY)


def compile_fx(original: Callable[..., Any], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from torch._inductor.virtualized import V

    from cutlass_backend.inductor import backend_list

    call = inspect.signature(original).bind(*args, **kwargs)
    patches = call.arguments.get("config_patches") or {}
    if V.aot_compilation and patches and backend_list.CONFIG_KEY not in patches and _has_our_op_on_gpu(call.args[0]):
        patches = backend_list.with_ours(patches)  # or the package would make the weight dense at every call
    if backend_list.needs_cache_key(patches):  # false once compile_fx calls itself with the patches applied
        return _compile_selected(original, call, patches)
    if V.aot_compilation and not patches and _OPS_MODULE in sys.modules and compat.apply(compat.PACKAGES):
        from cutlass_backend.inductor import aot_inductor

        with aot_inductor.our_ops_in_torch():
            return original(*args, **kwargs)
    return original(*args, **kwargs)


def _has_our_op_on_gpu(module: Any) -> bool:
    graphs = (x.graph for x in module.modules() if hasattr(x, "graph"))
    ours = (x for graph in graphs for x in graph.nodes if getattr(x.target, "namespace", None) == "cutlass_backend")
    return any(getattr(node.meta.get("val"), "is_cuda", False) for node in ours)


def _compile_selected(original: Callable[..., Any], call: inspect.BoundArguments, patches: dict[str, Any]) -> Any:
    from cutlass_backend.inductor import backend_list, graph_cache, head_start
    from cutlass_backend.runtime.device import warn_of_unusable

    graph, example_inputs = call.args[:2]
    head_start.start(example_inputs)
    warn_of_unusable(example_inputs)
    if not compat.apply(compat.LOWERING):
        call.arguments["config_patches"] = backend_list.without_ours(patches)
        return original(*call.args, **call.kwargs)

    from cutlass_backend.inductor import selection

    call.arguments["config_patches"] = patches = selection.prepare(graph, patches)
    with graph_cache.one_compile():
        compiled = original(*call.args, **call.kwargs)
    if backend_list.has_cache_key(patches) and _may_be_under_ddp():
        gc.collect()
    return compiled


def _may_be_under_ddp() -> bool:
    """Whether DDPOptimizer may be compiling a graph piece by piece, which needs a garbage collection after each.

    It sets `fakify_first_call` for each piece, and a local variable's finaliser clears it. If any traceback from the
    compile is left in a reference cycle, it keeps that variable until the next piece is half compiled. That piece is
    then really run, and our kernels get the null pointers of fake tensors.
    """
    if not compat.apply(compat.DDP):
        return True
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    return bool(context and context.fakify_first_call)
