"""The kinds of compile that our kernels cannot join."""

from typing import Any

from torch._inductor import config
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.inductor import tokens

_WRAPPERS = ("cpp_wrapper", "fx_wrapper")
_TIMED_ELSEWHERE = ("pipeline_max_autotune_gemm", "distributed_max_autotune_gemm")


def excludes_us(patches: dict[str, Any]) -> bool:
    """Whether this compile is of such a kind. If so, it warns.

    That is decided before Inductor's caches are asked, so a cached graph warns too.
    """
    with config.patch(patches):
        if not (reason := _obstacle()):
            return False
        log.info(f"declined this graph: {reason}")
        log.warn_once(f"{tokens.TOKEN} takes no part in this compile, because {reason}; other backends run its GEMMs")
        return True


def _obstacle() -> str | None:
    if V.aot_compilation:
        return "our kernels are called from Python, and an AOTInductor package runs without it"
    for mode in _WRAPPERS:
        if getattr(config, mode, False):
            return f"our kernels are called from Inductor's Python wrapper, which {mode} replaces"
    for mode in _TIMED_ELSEWHERE:
        if getattr(config, mode, False):
            return f"{mode} times choices in other processes"
    return None
