"""Prepares a compile that selected us."""

from typing import Any

from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

from cutlass_backend import log
from cutlass_backend.inductor import decompositions, selector, tokens
from cutlass_backend.toolchain import locate
from cutlass_backend.tuning.records import fingerprint


def activate(patches: dict[str, Any], table: decompositions.Table | None) -> dict[str, Any]:
    """The arguments of `compile_fx` that change."""
    with config.patch(patches):
        if not (config.max_autotune or config.max_autotune_gemm):
            log.warn_once(
                f"{tokens.TOKEN} has no effect while GEMM autotuning is off. "
                'Use mode="max-autotune", options={"max_autotune_gemm": True} or backend="cutlass".'
            )
            return {}
        selector.install()
        # A graph that was compiled without a toolchain must not be reused once there is one.
        stamp = fingerprint() + ("" if locate.is_complete() else "-NO-TOOLCHAIN")
        return {
            "config_patches": {**patches, tokens.KEY: tokens.stamped(stamp)},
            "decompositions": decompositions.amended(select_decomp_table() if table is None else table),
        }
