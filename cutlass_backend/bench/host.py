"""Host time per GEMM in a compiled graph, without CUDA graphs."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch

from cutlass_backend.bench.harness import QUIET, Case
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.inductor.tokens import TOKEN
from cutlass_backend.spec import GemmSpec, Problem

_PROBLEM = Problem(16, 256, 256)  # so small that the GPU always waits for the host
_LAUNCHES = 512  # per measurement; few enough to fit the driver's queue


def run(options: Options) -> Report:
    report = Report("Host time per GEMM", ["GEMMs in the graph", "ATen us", "ours us", "ours / ATen"])
    case = Case(_PROBLEM, GemmSpec(options.dtype))
    b = case.weight[0] / _PROBLEM.k**0.5
    for length in (1, 32):
        options.announce(f"compiling a chain of {length}")
        patches = [{**QUIET, "max_autotune_gemm": True, "max_autotune_gemm_backends": x} for x in ("ATEN", TOKEN)]
        calls = [partial(torch.compile(_chain, options=x, dynamic=False), case.a, b, length) for x in patches]
        laps = [[_host_us(call, _LAUNCHES // length) / length for call in calls] for _ in range(options.rounds + 1)]
        aten_us, our_us = map(Time.of, zip(*laps[1:], strict=True))
        figure = Figure.against({"ATen": aten_us}, our_us, op="host time", work=f"{length} GEMMs", dtype=options.dtype)
        report.add([str(length), f"{aten_us:.1f}", f"{our_us:.1f}", f"{our_us / aten_us:.2f}"], figure)
    return report


def _chain(a: torch.Tensor, b: torch.Tensor, length: int) -> torch.Tensor:
    for _ in range(length):
        a = a @ b
    return a


def _host_us(call: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = perf_counter()
    for _ in range(repeats):
        call()
    return (perf_counter() - start) * 1e6 / repeats
