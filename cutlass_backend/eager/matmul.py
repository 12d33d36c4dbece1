"""An eager GEMM that tunes each range of M when it first sees it."""

from bisect import bisect_left
from functools import lru_cache

import torch

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher
from cutlass_backend.runtime.operands import dtype_of, layout_of
from cutlass_backend.spec import Broadcast, Epilogue, GemmSpec, Layout, Plan, Problem, Range
from cutlass_backend.tuning import ranges, tuner

_Strided = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride, and misalignment in elements


def matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
    """`activation(a @ b + bias)`, for operands that agree. Raises UnsupportedError, having run nothing."""
    dispatcher = _prepare(a.device, a.dtype, _strided(a), _strided(b), bias is not None, activation)
    out = a.new_empty((a.shape[0], b.shape[1]))
    dispatcher(a, b, *(() if bias is None else (bias,)), out=out)
    return out


def _strided(x: torch.Tensor) -> _Strided:
    return x.shape, x.stride(), x.data_ptr() % 16 // 2


@lru_cache(maxsize=4096)
def _prepare(
    device: torch.device, dtype: torch.dtype, a: _Strided, b: _Strided, has_bias: bool, activation: str | None
) -> Dispatcher:
    gpu = gpu_of(device)
    (m, k), (_, n) = a[0], b[0]
    epilogue = Epilogue.acc()
    if has_bias:
        epilogue += Epilogue.input(0, Broadcast.ROW, dtype_of(dtype))
    if activation:
        epilogue = epilogue.apply(activation)
    families.check(GemmSpec(dtype_of(dtype)), Problem(m, n, k), gpu)
    layouts = layout_of("the left operand", *a, Layout.ROW), layout_of("the right operand", *b, Layout.COLUMN)
    spec = GemmSpec(dtype_of(dtype), a_layout=layouts[0], b_layout=layouts[1], epilogue=epilogue)

    bounds = ranges.bounds(n)
    tuned_m = bounds[bisect_left(bounds[:-1], m)]
    # In a weight's gradient it is K that follows the batch, so it gets ranges too.
    tuned_k = k if spec.a_is_k_major else 1 << (k - 1).bit_length()
    return _tune(spec, Problem(tuned_m, n, tuned_k), device)


@lru_cache(maxsize=4096)
def _tune(spec: GemmSpec, problem: Problem, device: torch.device) -> Dispatcher:
    kernels = families.candidates(spec, problem, gpu_of(device))
    if torch.cuda.is_current_stream_capturing() and not tuner.recall(problem, kernels, device):
        raise UnsupportedError("this shape was first seen during CUDA graph capture; run it once beforehand")
    best = tuner.winner(tuner.measure(spec, problem, kernels, device))
    return Dispatcher(Plan(spec, (Range(problem.m, best),)))
