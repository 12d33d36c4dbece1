"""Prepares a compile that selected us, or withdraws from one in which our kernels cannot run."""

from typing import Any

import torch
from torch._inductor import config

from cutlass_backend import log
from cutlass_backend.autotune.records import fingerprint
from cutlass_backend.inductor import backend_list, compat, fusion, graph_cache, passes, precision, selector

_TIMED_ELSEWHERE = ("pipeline_max_autotune_gemm", "distributed_max_autotune_gemm")


def prepare(graph: torch.nn.Module, patches: dict[str, Any]) -> dict[str, Any]:
    """Installs our hooks, and returns the config patches to compile with."""
    with config.patch(patches):
        if reason := _obstacle():  # checked before Inductor looks in its caches, so that a cached graph warns too
            log.info(f"declined this graph: {reason}")
            log.warn_once(
                f"{backend_list.PLUGIN} takes no part in this compile, because {reason}; other backends run its GEMMs"
            )
            return backend_list.without_ours(patches)
        if not (config.max_autotune or config.max_autotune_gemm):
            log.warn_once(
                f"{backend_list.PLUGIN} has no effect while GEMM autotuning is off. "
                'Use mode="max-autotune", options={"max_autotune_gemm": True} or backend="cutlass".'
            )
            return patches
        if not compat.apply(compat.AUTOTUNING, selector.install):
            return backend_list.without_ours(patches)
        # The cache key says which hooks were applied, so a graph that lacks a feature does not outlive the cause.
        cache_key = fingerprint() + "".join(f"{x:d}" for x in [*_apply_optional_hooks(), precision.allows_tf32()])
        cache_key += graph_cache.key_suffix()
        if backend_list.is_batch_invariant() and hasattr(config, "batch_invariant"):
            patches = {"batch_invariant": True, **patches}  # for Inductor's own reductions
        return backend_list.with_cache_key(patches, cache_key, precision.guard_convolutions(graph))


def _apply_optional_hooks() -> list[bool]:
    fuses = compat.apply(compat.FUSION, fusion.install)
    if fuses and not config.pattern_matcher:
        log.warn_once(f"{compat.FUSION.loss}, because Inductor's pattern_matcher is off")
    precision.install()
    return [
        fuses,
        # A pass that is installed later runs earlier, so fusion sees the GEMMs that this one makes.
        compat.apply(compat.DECOMPOSITIONS, passes.install_decompositions),
        compat.apply(compat.MM_PLUS_MM, passes.install_mm_plus_mm),
        *map(compat.apply, [compat.PADDING, compat.TRITON_CHOICES, compat.REDUCTIONS, compat.REPORT]),
    ]


def _obstacle() -> str | None:
    """Why our kernels cannot run in this kind of compile, or None if they can."""
    if getattr(config, "fx_wrapper", False):
        return "our kernels are called from Inductor's Python or C++ wrapper, which fx_wrapper replaces"
    for mode in _TIMED_ELSEWHERE:
        if getattr(config, mode, False):
            return f"{mode} times choices in other processes"
    return None
