"""A spec computed by ATen, as eager code would: the peer in a race, and the way out when we cannot run."""

import torch

from cutlass_backend.runtime import reference
from cutlass_backend.spec import Accumulator, Broadcast, Call, Constant, Epilogue, GemmSpec, Input


def run(spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor, out: torch.Tensor) -> None:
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


def _unscale(node: Epilogue) -> tuple[Epilogue, float]:
    match node:
        case Call("mul", (operand, Constant(factor))):
            return operand, factor
    return node, 1
