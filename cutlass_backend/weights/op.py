"""`torch.ops.cutlass_backend.mixed_mm`: 16-bit activations times a quantised weight."""

from typing import Any

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.compressed import dequantize
from cutlass_backend.weights.matmul import matmul
from cutlass_backend.weights.operands import check_operands, format_of
from cutlass_backend.weights.registration import autocast, define_op


def _fake(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    check_operands(a, b, *rest)
    return a.new_empty(a.shape[0], b.shape[1])


def _under_autocast(device_type: str, a: torch.Tensor, *rest: Any) -> Any:
    """Torch's own rule would round the scales, and cast fp8 codes."""
    *weight, bias, group_size = rest
    with torch.autocast(device_type, enabled=False):
        bias = None if bias is None else autocast(bias, device_type)
        return mixed_mm(autocast(a, device_type), *weight, bias, group_size)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, scales, points, offsets, _, group_size = inputs
    weight = [x for x in (b, scales, points, offsets) if x is not None]
    if any(x.requires_grad for x in weight):
        raise UnsupportedError("mixed_mm has no gradient for a weight's codes, scales or zeros; detach them")
    ctx.weights, ctx.k = format_of(b, scales, points, offsets, group_size), a.shape[1]
    ctx.save_for_backward(*weight)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needs_a, *_, needs_bias, _ = ctx.needs_input_grad
    grad_a = grad @ dequantize(ctx.weights, ctx.k, *ctx.saved_tensors, dtype=grad.dtype).t() if needs_a else None
    return grad_a, None, None, None, None, grad.sum(0) if needs_bias else None, None


_ARGUMENTS = "Tensor a, Tensor b, Tensor? scales, Tensor? points, Tensor? offsets, Tensor? bias, int? group_size"
mixed_mm = define_op("mixed_mm", _ARGUMENTS, matmul, _fake, _under_autocast, _save_for_backward, _backward)
