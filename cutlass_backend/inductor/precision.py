"""Where torch lets fp32 operands be rounded to TF32. `allow_tf32` and its like set the values that are read here."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import wrapt

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import tokens

_CUDNN: Any = torch.backends.cudnn


@cache
def install() -> None:
    wrapt.wrap_function_wrapper(torch._C, "_get_float32_matmul_precision", _old_setting)


def _old_setting(read: Callable[..., str], _instance: Any, _args: Any, _kwargs: Any) -> str:
    """Inductor keys its races by the old setting, which torch refuses to give once `fp32_precision` has been set."""
    try:
        return read()
    except RuntimeError:
        if not tokens.is_selected():
            raise
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def check_matmul(dtype: torch.dtype) -> None:
    if dtype == torch.float32 and not allows_tf32():
        raise UnsupportedError("the operands are fp32, and torch does not allow TF32 in matmuls")


def check_convolution(dtype: torch.dtype) -> None:
    if dtype == torch.float32 and not allows_tf32(is_convolution=True):
        raise UnsupportedError("the operands are fp32, and torch does not allow TF32 in convolutions")


def stamp() -> str:
    """For cache keys, since Inductor's own leave out cuDNN's setting and NVIDIA's variable."""
    return f"{allows_tf32():d}{allows_tf32(is_convolution=True):d}"


def allows_tf32(is_convolution: bool = False) -> bool:
    backend = _CUDNN.conv if is_convolution else torch.backends.cuda.matmul
    return backend.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
