"""`torch.ops.cutlass_backend.scaled_mm`: `(a @ b) * a_scales * b_scales + bias`, where both are int8 or both e4m3.

With `metadata`, `b` is the kept values of a 2:4 weight. Products are summed in fp32, or exactly for int8.
"""

from typing import Any

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.weights.operands import check_scaled_operands
from cutlass_backend.weights.registration import define_op
from cutlass_backend.weights.scaled_matmul import matmul


def _fake(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    check_scaled_operands(a, b, *rest)
    return a.new_empty((a.shape[0], b.shape[1]), dtype=rest[-1])


def _check_gradients(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    if any(x is not None and x.requires_grad for x in inputs[:5]):
        raise UnsupportedError("scaled_mm has no gradient for codes or scales; detach them")


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return None, None, None, None, None, grad.sum(0), None


_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? metadata, Tensor a_scales, Tensor b_scales, Tensor? bias, ScalarType out_dtype"
)
scaled_mm = define_op("scaled_mm", _ARGUMENTS, matmul, _fake, None, _check_gradients, _backward)
