"""A compiled layer with FP8 weights and activations, its quantising step included, against 16-bit cuBLAS."""

import torch
from torch.nn import functional

from cutlass_backend.bench.comparison import Comparison, Contender, compare
from cutlass_backend.bench.harness import describe_speedups, with_our_backend
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.shapes import LARGEST_LINEARS


def comparisons(options: Options) -> list[Comparison]:
    rivals = {"cuBLAS": Contender(_linear, is_dense=True)}
    return [
        Comparison("FP8 linear", x, _linear, with_our_backend(_linear), rivals, [x.n], weights="fp8", activations="fp8")
        for x in options.problems_or(LARGEST_LINEARS)
    ]


def run(options: Options) -> Report:
    title = f'FP8 weights and activations, with backend="cutlass", against {options.dtype}'
    report = compare(title, comparisons(options), options)
    report.summary.append(describe_speedups("All shapes", report.speedups))
    return report


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight)
