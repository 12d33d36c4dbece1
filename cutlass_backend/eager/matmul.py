"""A dense GEMM on our kernels, from the tensors alone."""

from functools import lru_cache

import torch

from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Launch
from cutlass_backend.runtime.operands import Strided, dense_spec, dtype_of
from cutlass_backend.spec import Problem
from cutlass_backend.spec.epilogue import linear_epilogue

_Strided = tuple[tuple[int, ...], tuple[int, ...], int]  # a Strided, which would take longer to make


def matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
    """`activation(a @ b + bias)`, for operands that agree. Raises UnsupportedError, having run nothing."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    dispatcher = _prepare(a.device, a.dtype, _strided(a), _strided(b), bias is not None, activation, is_deterministic)
    if isinstance(dispatcher, UnsupportedError):
        raise UnsupportedError(*dispatcher.args) from dispatcher.__cause__  # a new one, or its traceback would grow
    out = a.new_empty((a.shape[0], b.shape[1]))
    dispatcher(a, b, *(() if bias is None else (bias,)), out=out)
    return out


def _strided(x: torch.Tensor) -> _Strided:
    return x.shape, x.stride(), x.data_ptr() % 16 // 2


@lru_cache(maxsize=4096)
def _prepare(
    device: torch.device,
    dtype: torch.dtype,
    a: _Strided,
    b: _Strided,
    has_bias: bool,
    activation: str | None,
    _is_deterministic: bool,
) -> Launch | UnsupportedError:
    """Or why no kernel competes, which can take a search for nvcc to find out."""
    gpu = gpu_of(device)
    (m, k), (_, n) = a[0], b[0]
    epilogue = linear_epilogue(dtype_of(dtype), dtype_of(dtype) if has_bias else None, activation)
    spec = dense_spec(dtype_of(dtype), Strided(*a), Strided(*b), gpu.arch, epilogue)
    try:
        registry.check(spec, Problem(m, n, k), gpu)
    except UnsupportedError as reason:
        return reason.with_traceback(None)
    return on_demand.dispatcher(spec, Problem(m, n, k), device)
