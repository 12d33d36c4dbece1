"""The best lean kernel and the best stock kernel for each op, in one race with dense cuBLAS."""

from contextlib import suppress
from itertools import product
from statistics import geometric_mean

import torch

from cutlass_backend import settings
from cutlass_backend.bench import kernels
from cutlass_backend.bench.harness import DEVICE, Case, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Time
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Family, GemmSpec, Problem
from cutlass_backend.spec.ops import usual_spec

_OPS = ("dense", "int8", "sparse")


def run(options: Options) -> Report:
    columns = [f"{family} {what}" for family in Family for what in ("kernel", "speed-up")]
    title = f"Lean and stock kernels for {gpu_of(DEVICE).arch}, against dense cuBLAS"
    report = Report(title, ["op", "M x N x K", "cuBLAS us", *columns])
    entrants = {(op, problem): _entrants(op, problem, options) for op, problem in product(_OPS, options.problems)}
    kernels.build_all([kernel for own in entrants.values() for each in own.values() for kernel in each], options)

    for op in _OPS:
        speedups: dict[Family, list[float]] = {family: [] for family in Family}
        for problem in options.problems:
            best = {family: kernels.winner(problem, own, options) for family, own in entrants[op, problem].items()}
            us = _race(problem, best, options)
            row = [op, str(problem), f"{us['cuBLAS']:.1f}"]
            for family in Family:
                if family in best:
                    figure = kernels.figure(f"{op}, {family}", problem, best[family], us[family], cuBLAS=us["cuBLAS"])
                    report.figures.append(figure)
                    speedups[family].append(figure.speedup)
                row += [str(best[family].config), f"{speedups[family][-1]:.3f}"] if family in best else ["", ""]
            report.rows.append(row)
        means = (f"{family} {geometric_mean(own):.3f}x" for family, own in speedups.items() if own)
        report.summary.append(f"Geometric means for {op}: {', '.join(means)}")
    return report


def _entrants(op: str, problem: Problem, options: Options) -> dict[Family, list[Kernel]]:
    """As many of each as the autotuner takes when both compete."""
    gpu, entrants = gpu_of(DEVICE), {}
    for family, count in [(Family.LEAN, settings.candidates()), (Family.STOCK, registry.stock_share())]:
        spec = usual_spec(op, options.dtype, target=(gpu.arch, family))
        with suppress(UnsupportedError):
            entrants[family] = registry.candidates(spec, problem, gpu, count, family=family)
    return entrants


def _race(problem: Problem, best: dict[Family, Kernel], options: Options) -> dict[str, Time]:
    entrants = Case(problem, GemmSpec(options.dtype)).enter({"cuBLAS": torch.mm})
    for family, kernel in best.items():
        entrants |= Case(problem, kernel.spec).enter({family: kernels.launching(kernel)})
    return median_us(entrants, options)
