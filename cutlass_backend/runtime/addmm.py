"""Reads an epilogue as `alpha * product + beta * addend`, which ATen computes in one op."""

from typing import NamedTuple

import torch

from cutlass_backend.spec import Accumulator, Broadcast, Call, Constant, Epilogue, Input


class Addmm(NamedTuple):
    alpha: float
    addend: Input | None = None
    beta: float = 0

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, **out: torch.Tensor
    ) -> torch.Tensor:
        if self.addend is None or bias is None:
            bias = a.new_zeros(1)
        elif bias.dim() == 2 and (self.addend.broadcast is Broadcast.ROW or bias.shape[0] == 1):
            bias = bias[0]  # only a 1-D bias is fused into the GEMM
        return (torch.baddbmm if a.dim() == 3 else torch.addmm)(bias, a, b, alpha=self.alpha, beta=self.beta, **out)


def as_addmm(epilogue: Epilogue) -> Addmm | None:
    """None for a factor of zero too, which ATen would take to mean that NaN does not count."""
    terms = epilogue.operands if isinstance(epilogue, Call) and epilogue.function == "add" else (epilogue,)
    match [_unscale(term) for term in terms]:
        case [(Accumulator(0), alpha)] if alpha:
            return Addmm(alpha)
        case [(Accumulator(0), alpha), (Input() as addend, beta)] if alpha and beta:
            return Addmm(alpha, addend, beta)
    return None


def _unscale(node: Epilogue) -> tuple[Epilogue, float]:
    match node:
        case Call("mul", (operand, Constant(factor))):
            return operand, factor
    return node, 1
