"""Where torch lets fp32 operands be rounded to TF32. `allow_tf32` and its like set the values that are read here."""

import os
from typing import Any

import torch

from cutlass_backend.errors import UnsupportedError

_CUDNN: Any = torch.backends.cudnn


def check_matmul(dtype: torch.dtype) -> None:
    if dtype == torch.float32 and not _allows_tf32(torch.backends.cuda.matmul):
        raise UnsupportedError("the operands are fp32, and torch does not allow TF32 in matmuls")


def check_convolution(dtype: torch.dtype) -> None:
    if dtype == torch.float32 and not _allows_tf32(_CUDNN.conv):
        raise UnsupportedError("the operands are fp32, and torch does not allow TF32 in convolutions")


def stamp() -> str:
    """For cache keys, since Inductor's own leave out cuDNN's setting and NVIDIA's variable."""
    return f"{_allows_tf32(torch.backends.cuda.matmul):d}{_allows_tf32(_CUDNN.conv):d}"


def _allows_tf32(backend: Any) -> bool:
    return backend.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
