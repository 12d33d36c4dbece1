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

_OPS_MODULE = "cutlass_backend.ops"  # until it is loaded, no graph can hold an op of ours


def install(_compile_fx_module: ModuleType) -> None:
    compat.apply(compat.ENTRY)


def compile_fx(original: Callable[..., Any], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from torch._inductor.virtualized import V

    from cutlass_backend.inductor import tokens

    call = inspect.signature(original).bind(*args, **kwargs)
    patches = call.arguments.get("config_patches") or {}
    if tokens.needs_stamp(patches):  # false once compile_fx calls itself with the patches applied
        return _compile_selected(original, call, patches)
    if V.aot_compilation and not patches and _OPS_MODULE in sys.modules and compat.apply(compat.PACKAGES):
        from cutlass_backend.inductor import packages

        with packages.decompositions(call.arguments.get("decompositions")) as table:
            call.arguments["decompositions"] = table
            return original(*call.args, **call.kwargs)
    return original(*args, **kwargs)


def _compile_selected(original: Callable[..., Any], call: inspect.BoundArguments, patches: dict[str, Any]) -> Any:
    from cutlass_backend.inductor import graph_cache, modes, tokens
    from cutlass_backend.runtime.device import warn_of_unusable

    graph, example_inputs = call.args[:2]
    warn_of_unusable(example_inputs)
    if modes.excludes_us(patches) or not compat.apply(compat.LOWERING):
        call.arguments["config_patches"] = tokens.without_ours(patches)
        return original(*call.args, **call.kwargs)

    from cutlass_backend.inductor import activation

    call.arguments["config_patches"] = patches = activation.activate(graph, patches)
    with graph_cache.one_compile():
        compiled = original(*call.args, **call.kwargs)
    if tokens.has_stamp(patches):
        _release_frames()
    return compiled


def _release_frames() -> None:
    if compat.apply(compat.DDP):
        from cutlass_backend.inductor import ddp

        ddp.release_frames()
    else:
        gc.collect()
