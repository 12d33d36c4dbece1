"""`torch.ops.cutlass_backend.sparse_mm`: activations times a 2:4 weight of the same dtype.

`b` is the kept values as [kept_values(K), N], and `metadata` is their positions in CUTLASS's sm90 layout.
"""

from typing import Any

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.compressed import to_dense
from cutlass_backend.weights.operands import check_sparse_operands
from cutlass_backend.weights.packing import VALUE_PITCH
from cutlass_backend.weights.registration import autocast, define_op
from cutlass_backend.weights.sparse_matmul import matmul


def _autocast_values(b: torch.Tensor, device_type: str) -> torch.Tensor:
    """Torch's own cast would drop the padding that keeps each channel on 16 bytes."""
    cast = autocast(b, device_type)
    kept = b.shape[0]
    if cast is b or kept % VALUE_PITCH == 0:
        return cast
    return torch.nn.functional.pad(cast.t(), (0, -kept % VALUE_PITCH))[:, :kept].t()


def _fake(a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    check_sparse_operands(a, b, metadata, bias)
    return a.new_empty(a.shape[0], b.shape[1])


def _under_autocast(
    device_type: str, a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None
) -> Any:
    with torch.autocast(device_type, enabled=False):
        bias = None if bias is None else autocast(bias, device_type)
        return sparse_mm(autocast(a, device_type), _autocast_values(b, device_type), metadata, bias)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b, metadata, _ = inputs
    if b.requires_grad:
        raise UnsupportedError("sparse_mm has no gradient for a weight's values; detach them")
    ctx.k = a.shape[1]
    ctx.save_for_backward(b, metadata)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needs_a, _, _, needs_bias = ctx.needs_input_grad
    grad_a = grad @ to_dense(ctx.k, *ctx.saved_tensors).t() if needs_a else None
    return grad_a, None, None, grad.sum(0) if needs_bias else None


_ARGUMENTS = "Tensor a, Tensor b, Tensor metadata, Tensor? bias"
sparse_mm = define_op("sparse_mm", _ARGUMENTS, matmul, _fake, _under_autocast, _save_for_backward, _backward)
