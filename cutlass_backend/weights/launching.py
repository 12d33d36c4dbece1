"""What eager products by quantised and 2:4 weights share: finding a kernel, feeding it, and doing without one."""

import re
from collections.abc import Callable, Hashable, Sequence

import torch
from torch.nn import functional

from cutlass_backend import log
from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Launch
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.runtime.operands import dtype_of
from cutlass_backend.spec import GemmSpec, Problem, WeightFormat
from cutlass_backend.spec.epilogue import linear_epilogue
from cutlass_backend.spec.tensors import ALIGNMENT_BYTES

# What torch does without a kernel, in the words of the warning.
DEQUANTISES = "a quantised weight is dequantised"
MAKES_DENSE = "a 2:4 weight is made dense"
WIDENS = "8-bit activations and weights are widened"

_MAX_REMEMBERED = 16384
_dispatchers: dict[Hashable, Launch] = {}  # of calls that were already checked, by a description of their arguments

Describe = Callable[[], GemmSpec]  # may raise UnsupportedError


def on_our_kernels(
    fallback: str,
    check: Callable[[], Describe],
    a: torch.Tensor,
    b: torch.Tensor,
    inputs: Sequence[torch.Tensor | None],
    *options: Hashable,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor | None:
    """None if torch must multiply. On a GPU, a warning then says why. Eager decoding is bound by the time spent here.

    `check` refuses bad arguments, and is skipped for a call like one that has run. `options` are all else it reads.
    """
    described = [x if x is None else (x.shape, x.dtype, x.device) for x in (a, b, *inputs)]
    key = (fallback, *described, *options, out_dtype, torch.are_deterministic_algorithms_enabled())
    dispatcher = _dispatchers.get(key)
    if dispatcher is None:
        dispatcher = _try_choosing(check(), a, b.shape[1], fallback)
        if dispatcher is None:
            return None
        if len(_dispatchers) >= _MAX_REMEMBERED:
            _dispatchers.clear()
        _dispatchers[key] = dispatcher
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)
    dispatcher(readable(a), b, *[x for x in inputs if x is not None], out=out)
    return out


def linear_spec(
    a: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    weights: WeightFormat | None = None,
    sparse: bool = False,
) -> GemmSpec:
    """For activations that stay in 16 bits. Raises UnsupportedError."""
    if a.element_size() != 2:
        raise UnsupportedError(f"the activations are {a.dtype}, and our kernels need bf16 or fp16")
    epilogue = linear_epilogue(dtype_of(a.dtype), None if bias is None else dtype_of(bias.dtype), activation)
    return GemmSpec(dtype_of(a.dtype), epilogue=epilogue, weights=weights, sparse=sparse)


def warn_fallback(fallback: str, reason: object) -> None:
    message = f"{fallback} and multiplied by torch, because {reason}"
    log.warn_once(message, topic=re.sub(r"\d+", "", message))


def readable(a: torch.Tensor) -> torch.Tensor:
    """`a`, or a copy whose rows are contiguous and start on 16 bytes. It is small beside the weight."""
    pitch, step = a.stride()
    m, k = a.shape
    unit = ALIGNMENT_BYTES // a.element_size()
    if step == 1 and pitch >= k and pitch % unit == 0 and a.data_ptr() % ALIGNMENT_BYTES == 0:
        return a
    return a.new_empty((m, k + -k % unit))[:, :k].copy_(a)


def in_torch(a: torch.Tensor, dense: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
    """`activation(a @ dense + bias)`, where the bias may have another dtype."""
    if bias is None or bias.dtype == a.dtype:
        out = functional.linear(a, dense.t(), bias)
    else:
        out = (a @ dense + bias).to(a.dtype)
    return activate(out, activation)


def _try_choosing(describe: Describe, a: torch.Tensor, n: int, fallback: str) -> Launch | None:
    if a.is_cpu or a.is_meta or a.numel() * n == 0:
        return None
    try:
        gpu_of(a.device)
        return on_demand.dispatcher(describe(), Problem(a.shape[0], n, a.shape[1]), a.device)
    except UnsupportedError as reason:
        warn_fallback(fallback, reason)
        return None
