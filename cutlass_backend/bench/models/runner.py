"""One way of compiling one model, in a process of its own, so that several can compile at once.

They share the GPU, so whatever times it, autotuners included, first takes a lock that they all know.
"""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from math import ceil
from typing import Any, NamedTuple
from unittest import mock

import torch
import wrapt
from filelock import FileLock
from torch import nn
from torch._inductor.runtime.benchmarking import benchmarker
from torch.nn import functional

from cutlass_backend.autotune import timer
from cutlass_backend.bench import harness
from cutlass_backend.bench.cost import Cost, cost_of
from cutlass_backend.bench.models.workloads import MOST_STEPS, Step, Workload
from cutlass_backend.errors import MismatchError
from cutlass_backend.reporting import report
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.quantize import quantize_
from cutlass_backend.weights.sparsify import sparsify_

OURS = "cutlass"
COMPILERS: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {
    "default": harness.with_defaults,
    "max-autotune": partial(harness.compiled, backends="ATEN,TRITON"),
    OURS: harness.with_our_backend,
}
_CONVERSIONS: dict[str, Callable[[nn.Module], object]] = {
    "dense": lambda _: None,
    "int8": partial(quantize_, weights="int8"),
    "int4": partial(quantize_, weights="int4"),
    "2:4": partial(sparsify_, prune=True),
    "fp8 x fp8": partial(quantize_, weights="fp8", activations="fp8"),
}
# Of the logits, in norm. Eight random layers amplify the rounding of bf16 to about 0.03, and that of FP8 to 0.25.
_ERROR, _FP8_ERROR = 0.08, 0.4
_LAP_US = 30_000


class Contender(NamedTuple):
    model: Callable[[], nn.Module]
    compiler: str
    weights: str = "dense"


class Compiled(NamedTuple):
    cost: Cost
    error: float  # against eager, on the same weights dequantised
    kernels: list[str]  # each launch of ours in one step
    dtypes: list[str]  # of its GEMMs, if it is ours


class Runner:
    """Its methods run in its process, in the order of their calls. Loading uses the GPU without the lock."""

    def __init__(self, contender: Contender, works: Sequence[Workload], lock: str, variables: dict[str, str]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, variables):  # the first job starts the process
            self.loaded: Future[Any] = self._pool.submit(_load, contender, works, lock)

    def compile(self, workload: Workload) -> Future[Compiled]:
        """Waits until the model is loaded, and passes on any failure of that."""
        return self.loaded if self.loaded.exception() else self._pool.submit(_call, _Process.compile, workload)

    def lap_us(self, workload: Workload) -> float:
        us: float = self._pool.submit(_call, _Process.lap_us, workload).result()
        return us

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class _Process:
    @torch.no_grad()
    def __init__(self, contender: Contender, works: Sequence[Workload], lock: str) -> None:
        self._contender, self._gpu = contender, FileLock(lock, poll_interval=0.002)
        self._graphs: dict[Workload, torch.cuda.CUDAGraph] = {}
        self._functions: list[object] = []  # which own what their graphs read
        self._model = contender.model().requires_grad_(False)
        _CONVERSIONS[contender.weights](self._model)
        self._steps = {work: work.step(self._model) for work in works}
        self._expected = {work: _reference(self._model, step) for work, step in self._steps.items()}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        for owner, name in [(timer, "race"), (benchmarker, "benchmark_gpu")]:
            wrapt.wrap_function_wrapper(owner, name, self._alone)

    @torch.no_grad()
    def compile(self, workload: Workload) -> Compiled:
        step, expected, is_ours = self._steps[workload], self._expected[workload], self._contender.compiler == OURS
        function = COMPILERS[self._contender.compiler](step.function)
        run = partial(function, self._model, *step.arguments)
        cost = cost_of(run)

        with self._gpu, torch.compiler.set_stance("fail_on_recompile"):
            dtypes = sorted({f"{x.a} x {x.b}" for x in report(run).gemms}) if is_ours else []
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits, *_ = run()
            self._graphs[workload] = graph
            self._functions.append(function)
            step.rewind()
            logits.fill_(torch.nan)
            _, kernels = our_launches(graph.replay)
            error = float((logits - expected).norm() / expected.norm())
        if not error <= (_FP8_ERROR if "fp8 x fp8" in dtypes else _ERROR):
            _, compiler, weights = self._contender
            raise MismatchError(f"{workload.name}, {weights}, has a relative error of {error:.1e} under {compiler}")
        return Compiled(cost, error, kernels, dtypes)

    def lap_us(self, workload: Workload) -> float:
        """For one step. The first two wake the GPU, and say how many fill a lap."""
        graph, step = self._graphs[workload], self._steps[workload]
        with self._gpu:
            step.rewind()
            graph.replay()
            count = min(ceil(_LAP_US / timer.Stopwatch(graph.replay).us()), MOST_STEPS - 2)
            return timer.Stopwatch(partial(_replay, graph, count)).us() / count

    def _alone(self, time: Callable[..., Any], _instance: object, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._gpu:
            return time(*args, **kwargs)


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> None:
    for _ in range(count):
        graph.replay()


def _reference(model: nn.Module, step: Step) -> torch.Tensor:
    """In eager, without our kernels."""

    def dequantised(layer: Any, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, layer.weight.to_dense(), layer.bias)

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(getattr(layer, "weight", None), CompressedWeight):
                stack.enter_context(mock.patch.object(layer, "forward", partial(dequantised, layer)))
        logits: torch.Tensor = step.function(model, *step.arguments)[0]
    step.rewind()
    return logits.float()


_process: _Process


def _load(contender: Contender, works: Sequence[Workload], lock: str) -> None:
    global _process
    _process = _Process(contender, works, lock)


def _call(method: Callable[[_Process, Workload], Any], workload: Workload) -> Any:
    return method(_process, workload)
