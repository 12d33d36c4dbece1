"""Wraps `compile_fx`, through which every Inductor compile passes."""

import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import wrapt

_OPS_MODULE = "cutlass_backend.weights.registration"  # until it is loaded, no graph can hold an op of ours


def install(compile_fx_module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(compile_fx_module, "compile_fx", _compile_fx)


def _compile_fx(original: Callable[..., Any], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Imported late: `install` runs while Inductor is still importing itself.
    from torch._inductor.virtualized import V

    from cutlass_backend.inductor import ddp, tokens

    call = inspect.signature(original).bind(*args, **kwargs)
    patches = call.arguments.get("config_patches") or {}
    if tokens.needs_stamp(patches):  # false once compile_fx calls itself with the patches applied
        from cutlass_backend.inductor import graph_cache

        call.arguments["config_patches"] = _selected(patches, call.args[1])
        with graph_cache.one_compile():
            compiled = original(*call.args, **call.kwargs)
        ddp.release_frames()
        return compiled
    if V.aot_compilation and not patches and _OPS_MODULE in sys.modules:
        from cutlass_backend.inductor import packages

        call.arguments["decompositions"] = packages.decompositions(call.arguments.get("decompositions"))
    return original(*call.args, **call.kwargs)


def _selected(patches: dict[str, Any], example_inputs: Sequence[object]) -> dict[str, Any]:
    from cutlass_backend.inductor import activation, modes
    from cutlass_backend.runtime.device import warn_of_unusable

    warn_of_unusable(example_inputs)
    return modes.withdrawn(patches) or activation.activate(patches)
