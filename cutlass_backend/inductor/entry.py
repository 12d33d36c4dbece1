"""Wraps `compile_fx`, through which every Inductor compile passes."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def install(compile_fx_module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(compile_fx_module, "compile_fx", _compile_fx)


def _compile_fx(original: Callable[..., Any], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Imported late: `install` runs while Inductor is still importing itself.
    from cutlass_backend.inductor import tokens

    call = inspect.signature(original).bind(*args, **kwargs)
    patches = call.arguments.get("config_patches") or {}
    if not tokens.needs_stamp(patches):  # not selected, or compile_fx calling itself with the patches applied
        return original(*args, **kwargs)

    from cutlass_backend.inductor import activation

    call.arguments["config_patches"] = activation.activate(patches)
    return original(*call.args, **call.kwargs)
