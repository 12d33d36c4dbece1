"""Multiplies by a quantised weight: on our kernels where they can, and otherwise in plain torch."""

import re
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional

from cutlass_backend import log
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher
from cutlass_backend.runtime.operands import ALIGNMENT_BYTES, dtype_of
from cutlass_backend.runtime.quantized import dequantize
from cutlass_backend.runtime.reference import FUNCTIONS
from cutlass_backend.spec import Broadcast, Epilogue, GemmSpec, Problem, WeightFormat
from cutlass_backend.tuning import on_demand
from cutlass_backend.weights.operands import check_operands

_ROW_UNIT = ALIGNMENT_BYTES // 2  # in 16-bit activations
_MAX_REMEMBERED = 16384
_dispatchers: dict[tuple[object, ...], Dispatcher] = {}


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor | None,
    points: torch.Tensor | None,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_size: int | None,
    activation: str | None = None,
) -> torch.Tensor:
    """`mixed_mm` and then an activation, without autograd. Eager decoding is bound by the time spent here."""
    inputs = [x for x in (scales, points, offsets, bias) if x is not None]
    described = [x if x is None else (x.shape, x.dtype, x.device) for x in (a, b, scales, points, offsets, bias)]
    key = (*described, group_size, activation)
    dispatcher = _dispatchers.get(key)
    if dispatcher is None:
        weights = check_operands(a, b, scales, points, offsets, bias, group_size)
        dispatcher = _try_tuning(weights, a, b.shape[1], bias, activation)
        if dispatcher is None:
            return _in_torch(weights, a, b, inputs[: weights.side_operands], bias, activation)
        if len(_dispatchers) >= _MAX_REMEMBERED:
            _dispatchers.clear()
        _dispatchers[key] = dispatcher
    out = a.new_empty((a.shape[0], b.shape[1]))
    dispatcher(_readable(a), b, *inputs, out=out)
    return out


def warn_fallback(reason: object) -> None:
    message = f"a quantised weight is dequantised and multiplied by torch, because {reason}"
    log.warn_once(message, topic=re.sub(r"\d+", "", message))


def _try_tuning(
    weights: WeightFormat, a: torch.Tensor, n: int, bias: torch.Tensor | None, activation: str | None
) -> Dispatcher | None:
    if a.is_cpu or a.is_meta or a.numel() * n == 0:
        return None
    try:
        gpu_of(a.device)
        if a.element_size() != 2:
            raise UnsupportedError(f"the activations are {a.dtype}, and our kernels need bf16 or fp16")
        epilogue = Epilogue.acc()
        if bias is not None:
            epilogue += Epilogue.input(0, Broadcast.ROW, dtype_of(bias.dtype))
        if activation:
            epilogue = epilogue.apply(activation)
        spec = GemmSpec(dtype_of(a.dtype), epilogue=epilogue, weights=weights)
        return _tune(spec, Problem(a.shape[0], n, a.shape[1]), a.device)
    except UnsupportedError as reason:
        warn_fallback(reason)
        return None


def _tune(spec: GemmSpec, problem: Problem, device: torch.device) -> Dispatcher:
    """On a thread of its own: while Inductor warms up a CUDA graph, all that this one allocates stays reserved."""
    if torch.cuda.is_current_stream_capturing():
        return on_demand.dispatcher(spec, problem, device)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        return thread.submit(on_demand.dispatcher, spec, problem, device).result()


def _readable(a: torch.Tensor) -> torch.Tensor:
    """`a`, or a copy whose rows are contiguous and start on 16 bytes. It is small beside the weight."""
    pitch, step = a.stride()
    m, k = a.shape
    if step == 1 and pitch >= k and pitch % _ROW_UNIT == 0 and a.data_ptr() % ALIGNMENT_BYTES == 0:
        return a
    return a.new_empty((m, k + -k % _ROW_UNIT))[:, :k].copy_(a)


def _in_torch(
    weights: WeightFormat,
    a: torch.Tensor,
    b: torch.Tensor,
    sides: list[torch.Tensor],
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    dense = dequantize(weights, a.shape[1], b, *sides, dtype=a.dtype)
    if bias is None or bias.dtype == a.dtype:
        out = functional.linear(a, dense.t(), bias)
    else:
        out = (a @ dense + bias).to(a.dtype)
    return FUNCTIONS[activation](out) if activation else out
