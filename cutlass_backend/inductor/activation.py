"""Prepares a compile that selected us."""

from typing import Any

import torch
from torch._inductor import config

from cutlass_backend import log
from cutlass_backend.inductor import (
    census,
    decompositions,
    graph_cache,
    patterns,
    precision,
    selector,
    token_kernels,
    tokens,
)
from cutlass_backend.inductor.fusion import rewrite
from cutlass_backend.screening import worker
from cutlass_backend.tuning.records import fingerprint


def activate(patches: dict[str, Any]) -> dict[str, Any]:
    """Gives the config patches to compile with."""
    with config.patch(patches):
        if not (config.max_autotune or config.max_autotune_gemm):
            log.warn_once(
                f"{tokens.TOKEN} has no effect while GEMM autotuning is off. "
                'Use mode="max-autotune", options={"max_autotune_gemm": True} or backend="cutlass".'
            )
            return patches
        rewrite.install()
        decompositions.install()  # second, so that the GEMMs which it makes can be fused
        patterns.install()
        selector.install()
        token_kernels.install()
        census.install()
        if torch.cuda.is_initialized():
            worker.start_build()
        return {**patches, **graph_cache.patches(), tokens.KEY: tokens.stamped(fingerprint() + precision.stamp())}
