"""Inductor pads GEMMs for cuBLAS before our pass sees them. Its copies and slices would hide what we can fuse."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch._inductor import config

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import compat, tokens
from cutlass_backend.inductor.fusion.matmul import Matmul, is_compressed, read
from cutlass_backend.spec import Layout
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES


def install() -> None:
    compat.apply(compat.PADDING)


def should_pad(decide: Callable[..., bool], _instance: None, args: Any, kwargs: dict[str, Any]) -> bool:
    if tokens.is_selected():
        from torch._inductor.fx_passes import pad_mm  # late, so that fusion does not depend on it

        gemm = args[0].output_node()
        with suppress(UnsupportedError):
            if is_compressed(gemm):
                read(gemm)
                return False
            if not config.force_shape_pad and pad_mm.can_pad(*args[1:], **kwargs) and _would_align_nothing(read(gemm)):
                return False
    return decide(*args, **kwargs)


def _would_align_nothing(matmul: Matmul) -> bool:
    """Inductor also pads M when no operand is contiguous along it, if noise in its timing favours that."""
    spec, problem = matmul.recipe.spec, matmul.problem
    unit = ALIGNMENT_BYTES // spec.dtype.bytes
    is_aligned = spec.alignment == ALIGNMENT_BYTES and problem.n % unit == 0 and problem.k % unit == 0
    return is_aligned and spec.a_layout is Layout.ROW
