"""The method that every GEMM benchmark shares: check first, then replay over weights that L2 cannot hold."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from types import FunctionType
from typing import Any, TypeVar

import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench.report import Options
from cutlass_backend.bench.results import Time
from cutlass_backend.inductor.backend import backend
from cutlass_backend.runtime.operands import RandomOperands, torch_dtype
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import GemmSpec, Problem

T = TypeVar("T")
Matmul = Callable[..., torch.Tensor]  # of the activations, then the weight's tensors
DEVICE = torch.device("cuda")
QUIET: dict[str, Any] = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}


class Case:
    def __init__(self, problem: Problem, spec: GemmSpec) -> None:
        self.a, *self.weight = RandomOperands(spec, DEVICE)(problem)
        self._reference = Reference(spec, self.a, *self.weight)
        self.problem, self.dtype = problem, torch_dtype(spec.out_dtype)

    def enter(self, contenders: dict[str, Matmul], repacked: timer.Weight | None = None) -> dict[str, timer.Entrant]:
        """Checks each. They take the case's weight, or the same values `repacked` in a layout of their own."""
        weight = repacked or self.weight
        for name, contender in contenders.items():
            poison_next((self.problem.batches, *self.problem[:2]), self.dtype)
            self._reference.check(name, contender(self.a, *weight))
        copies = timer.weight_copies(weight, self.problem.m)
        return {name: (partial(contender, self.a), copies) for name, contender in contenders.items()}


def poison_next(size: Sequence[int], dtype: torch.dtype) -> None:
    """Fills and frees the memory that the next output of that size will get. All bits set is NaN in any float."""
    torch.empty(size, dtype=dtype, device=DEVICE).view(torch.uint8).fill_(255)


def refusal_of(call: Callable[[], object]) -> str | None:
    """Why an op of torch's does not take its arguments, if it does not."""
    try:
        call()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0]
    return None


def median_us(entrants: dict[str, timer.Entrant], options: Options) -> dict[str, Time]:
    return dict(zip(entrants, map(Time.of, timer.race(list(entrants.values()), options.rounds)), strict=True))


def dense_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def compiled(matmul: Callable[..., T], backends: str) -> Callable[..., T]:
    """Under max-autotune. The timer brings its own CUDA graph."""
    mode = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    return _compile(matmul, options={**mode, **QUIET, "max_autotune_gemm_backends": backends})


def with_defaults(function: Callable[..., T]) -> Callable[..., T]:
    return _compile(function)


def with_our_backend(function: Callable[..., T]) -> Callable[..., T]:
    return _compile(function, backend=backend, options=QUIET)


def _compile(function: Callable[..., T], **how: Any) -> Callable[..., T]:
    # Dynamo shares graphs, and counts recompiles, by code object.
    fresh = FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(fresh, dynamic=False, **how)


def describe_speedups(label: str, speedups: Sequence[float]) -> str:
    return f"{label}: geometric mean {geometric_mean(speedups):.3f}x, worst {min(speedups):.3f}x"
