"""The method that every GEMM benchmark shares: check first, then replay over weights that L2 cannot hold."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean, median
from types import FunctionType
from typing import Any

import torch

from cutlass_backend.bench.report import Options
from cutlass_backend.runtime.operands import TORCH_DTYPES, RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.tuning import timer

Matmul = Callable[..., torch.Tensor]  # of the activations, then the weight's tensors
DEVICE = torch.device("cuda")
QUIET: dict[str, Any] = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}


class Case:
    def __init__(self, problem: Problem, spec: GemmSpec) -> None:
        self.a, *self.weight = RandomOperands(spec, DEVICE)(problem)
        self._reference = Reference(spec, self.a, *self.weight)
        self.problem, self.dtype = problem, TORCH_DTYPES[spec.dtype]

    def enter(self, contenders: dict[str, Matmul], repacked: timer.Weight | None = None) -> dict[str, timer.Entrant]:
        """Checks each. They take the case's weight, or the same values `repacked` in a layout of their own."""
        weight = repacked or self.weight
        for name, contender in contenders.items():
            self.a.new_full(self.problem[:2], torch.nan, dtype=self.dtype)  # its memory becomes the next output
            self._reference.check(name, contender(self.a, *weight))
        copies = timer.weight_copies(weight, self.problem.m)
        return {name: (partial(contender, self.a), copies) for name, contender in contenders.items()}


def median_us(entrants: dict[str, timer.Entrant], options: Options) -> dict[str, float]:
    return dict(zip(entrants, map(median, timer.race(list(entrants.values()), options.rounds)), strict=True))


def dense_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def compiled(matmul: Matmul, backends: str) -> Matmul:
    """Under max-autotune. The timer brings its own CUDA graph."""
    mode = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    # Dynamo shares graphs, and counts recompiles, by code object.
    fresh = FunctionType(matmul.__code__.replace(), matmul.__globals__)
    return torch.compile(fresh, options={**mode, **QUIET, "max_autotune_gemm_backends": backends}, dynamic=False)


def describe_speedups(label: str, speedups: Sequence[float]) -> str:
    return f"{label}: geometric mean {geometric_mean(speedups):.3f}x, worst {min(speedups):.3f}x"
