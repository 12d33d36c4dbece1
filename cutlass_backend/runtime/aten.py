"""A spec computed by ATen, as eager code would: the peer in a race, and the way out when we cannot run."""

import torch
from torch.nn import functional

from cutlass_backend.runtime import reference
from cutlass_backend.spec import Accumulator, Broadcast, Call, Constant, Epilogue, GemmSpec, Input

_SPARSE_ROW_UNIT = 8  # torch's sparse kernel stores this many of M at a time


def run(spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor, out: torch.Tensor) -> None:
    if spec.semi_structured and has_sparse_kernel(a.device):
        out.copy_(sparse_mm(spec, a, b, *inputs))
        return
    # 8-bit operands widen exactly.
    a, b = a.to(out.dtype), reference.dense_weight(spec, a.shape[1], b, *inputs[: spec.side_operands], dtype=out.dtype)
    inputs = inputs[spec.side_operands :]
    match spec.epilogue:
        case Accumulator():
            torch.mm(a, b, out=out)
            return
        case Call("add", (product, addend)):
            (product, alpha), (addend, beta) = _unscale(product), _unscale(addend)
            if isinstance(product, Accumulator) and isinstance(addend, Input) and inputs[0].dtype == out.dtype:
                bias = inputs[0]
                if addend.broadcast is Broadcast.ROW and bias.dim() == 2:
                    bias = bias[0]  # only a 1-D bias is fused into the GEMM
                torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)
                return
    out.copy_(reference.evaluate(spec.epilogue, torch.mm(a, b, out_dtype=torch.float32), inputs))


def has_sparse_kernel(device: torch.device) -> bool:
    """Torch refuses to run its kernel for CUTLASS's 2:4 layout on any GPU but these."""
    return torch.cuda.get_device_capability(device)[0] == 8


def sparse_mm(
    spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, *inputs: torch.Tensor
) -> torch.Tensor:
    """A `semi_structured` spec on torch's own kernel, whose result is column-major."""
    m, n = a.shape[0], b.shape[1]
    padded = functional.pad(a, (0, 0, 0, -m % _SPARSE_ROW_UNIT)) if m % _SPARSE_ROW_UNIT else a
    operands = b.t(), metadata.view(torch.int16).view(n, -1), padded.t()
    match spec.epilogue:
        case Call("add", (product, addend)):
            (product, alpha), (addend, beta) = _unscale(product), _unscale(addend)
            if (product, addend) == (Accumulator(), Input(0, Broadcast.ROW, spec.dtype)):
                bias = inputs[0].reshape(n)
                return torch._sparse_semi_structured_addmm(bias, *operands, alpha=alpha, beta=beta).t()[:m]
    return reference.evaluate(spec.epilogue, torch._sparse_semi_structured_mm(*operands).t()[:m], inputs)


def _unscale(node: Epilogue) -> tuple[Epilogue, float]:
    match node:
        case Call("mul", (operand, Constant(factor))):
            return operand, factor
    return node, 1
