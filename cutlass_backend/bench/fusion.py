"""What follows a GEMM, through torch.compile."""

import torch
from torch.nn import functional

from cutlass_backend.bench.comparison import Comparison, Contender, compare
from cutlass_backend.bench.harness import compiled, with_our_backend
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.shapes import GELU_LINEARS, RESIDUAL_LINEARS
from cutlass_backend.eager.linear import linear


def comparisons(options: Options) -> list[Comparison]:
    rows = []
    for problem in options.problems_or(GELU_LINEARS):
        rivals = {"max-autotune": Contender(compiled(_gelu, "ATEN,TRITON"))}
        rows.append(
            Comparison("bias + GELU", problem, _gelu, with_our_backend(_gelu), rivals, [problem.n], [(problem.n,)])
        )
    for problem in options.problems_or(RESIDUAL_LINEARS):
        rivals = {"our plain GEMM": Contender(lambda x, w, *_: linear(x, w), lambda x, w, *_: x @ w.t())}
        ours, others = with_our_backend(_residual), [(problem.n,), problem[:2]]
        rows.append(Comparison("bias + residual", problem, _residual, ours, rivals, [problem.n], others))
    return rows


def run(options: Options) -> Report:
    return compare('Epilogues, with backend="cutlass"', comparisons(options), options)


def _gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def _residual(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight, bias) + residual
