"""Prepares a compile that selected us."""

from typing import Any

import torch
from torch._inductor import config

from cutlass_backend import log
from cutlass_backend.autotune.records import fingerprint
from cutlass_backend.inductor import compat, decompositions, graph_cache, patterns, precision, selector, tokens
from cutlass_backend.inductor.fusion import rewrite
from cutlass_backend.standalone import worker


def activate(graph: torch.nn.Module, patches: dict[str, Any]) -> dict[str, Any]:
    """Gives the config patches to compile with."""
    with config.patch(patches):
        if not (config.max_autotune or config.max_autotune_gemm):
            log.warn_once(
                f"{tokens.TOKEN} has no effect while GEMM autotuning is off. "
                'Use mode="max-autotune", options={"max_autotune_gemm": True} or backend="cutlass".'
            )
            return patches
        if not compat.apply(compat.AUTOTUNING, selector.install):
            return tokens.without_ours(patches)
        # Which hooks were applied is in the stamp, so that a graph which lacks a feature does not outlive the cause.
        stamp = fingerprint() + "".join(f"{x:d}" for x in [*_apply_optional_hooks(), precision.allows_tf32()])
        if torch.cuda.is_initialized():
            worker.start_build()
        return tokens.stamped(patches, stamp + graph_cache.stamp(), precision.guard_convolutions(graph))


def _apply_optional_hooks() -> list[bool]:
    fuses = compat.apply(compat.FUSION, rewrite.install)
    if fuses and not config.pattern_matcher:
        log.warn_once(f"{compat.FUSION.loss}, because Inductor's pattern_matcher is off")
    precision.install()
    return [
        fuses,
        compat.apply(compat.DECOMPOSITIONS, decompositions.install),  # after fusion, so that its GEMMs can be fused
        compat.apply(compat.MM_PLUS_MM, patterns.install),
        *map(compat.apply, [compat.PADDING, compat.TRITON_CHOICES, compat.REDUCTIONS, compat.REPORT]),
    ]
