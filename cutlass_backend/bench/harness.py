"""The method that every GEMM benchmark shares: check first, then replay over weights that L2 cannot hold."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch

from cutlass_backend.bench.report import Options
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.tuning import timer

Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
DEVICE = torch.device("cuda")
QUIET: dict[str, Any] = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}


class Case:
    def __init__(self, problem: Problem, options: Options) -> None:
        spec = GemmSpec(options.dtype)
        self.a, self.b = RandomOperands(spec, DEVICE)(problem)
        self._reference = Reference(spec, self.a, self.b)
        self._rounds = options.rounds

    def time(self, contenders: dict[str, Matmul]) -> dict[str, float]:
        """Median microseconds per call."""
        for name, contender in contenders.items():
            self.a.new_full((self.a.shape[0], self.b.shape[1]), torch.nan)  # its memory becomes the next output
            self._reference.check(name, contender(self.a, self.b))
        calls = [partial(contender, self.a) for contender in contenders.values()]
        laps = timer.race(calls, timer.weight_copies([self.b], self.a.shape[0]), self._rounds)
        return dict(zip(contenders, map(median, laps), strict=True))


def compiled_matmul(backends: str, **options: Any) -> Matmul:
    """`a @ b` under max-autotune. The timer brings its own CUDA graph."""
    mode = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    options = {**mode, **QUIET, "max_autotune_gemm_backends": backends, **options}

    def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    matmul.__code__ = matmul.__code__.replace()  # Dynamo shares graphs, and counts recompiles, by code object
    return torch.compile(matmul, options=options, dynamic=False)


def describe_speedups(label: str, speedups: Sequence[float]) -> str:
    return f"{label}: geometric mean {geometric_mean(speedups):.3f}x, worst {min(speedups):.3f}x"
