"""Our FP8 kernels against `torch._scaled_mm`: cuBLASLt with tensor-wise scales, and ATen's choice with row-wise."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench import kernels
from cutlass_backend.bench.harness import DEVICE, Matmul, describe_speedups, median_us, poison_next, refusal_of
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Time
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import TORCH_DTYPES, RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import DType, Epilogue, GemmSpec, Problem


class _Variant(NamedTuple):
    is_row_wise: bool
    is_fast: bool

    def __str__(self) -> str:
        return ("row-wise" if self.is_row_wise else "tensor-wise") + ", fast" * self.is_fast

    def spec(self, dtype: DType) -> GemmSpec:
        shapes = ("column", "row") if self.is_row_wise else ("scalar", "scalar")
        a_scales, b_scales = (Epilogue.input(index, shape, DType.FP32) for index, shape in enumerate(shapes))
        scaled = Epilogue.acc() * a_scales * b_scales
        return GemmSpec(dtype, epilogue=scaled, operands="fp8", fast_accumulation=self.is_fast)

    def scales(self, problem: Problem) -> list[torch.Tensor]:
        m, n = problem[:2] if self.is_row_wise else (1, 1)
        return [(torch.rand(shape, device=DEVICE) + 1) / 8 for shape in [(m, 1), (1, n)]]


_VARIANTS = [_Variant(is_row_wise, is_fast) for is_row_wise in (False, True) for is_fast in (False, True)]


def entrants(options: Options) -> dict[tuple[Problem, bool], list[Kernel]]:
    """By size and accumulation. Only tensor-wise kernels are tuned, and row-wise ones take their configs."""
    return {
        (problem, is_fast): registry.candidates(_Variant(False, is_fast).spec(options.dtype), problem, gpu_of(DEVICE))
        for problem in options.problems
        for is_fast in (False, True)
    }


def run(options: Options) -> Report:
    columns = [f"{variant}{figure}" for variant in _VARIANTS for figure in ("", " us")]
    title = "FP8 against torch._scaled_mm: the speed-up, then their time / ours"
    report = Report(title, ["M x N x K", *columns, "kernel", "fast kernel"])
    speedups: dict[_Variant, list[float]] = defaultdict(list)
    for problem, winners in _winners(options).items():
        options.announce(f"comparing {problem}")
        us, cells = _race(problem, winners, options, report), []
        for variant in _VARIANTS:
            ours, theirs = us[f"ours, {variant}"], us.get(f"torch, {variant}")
            if theirs:
                speedups[variant].append(theirs / ours)
                report.figures.append(kernels.figure(f"FP8, {variant}", problem, winners[variant], ours, ATen=theirs))
            cells += [f"{theirs / ours:.3f}", f"{theirs:.1f} / {ours:.1f}"] if theirs else ["", f"- / {ours:.1f}"]
        report.rows.append([str(problem), *cells, *(str(winners[variant].config) for variant in _VARIANTS[:2])])
    report.summary += [describe_speedups(str(variant).capitalize(), each) for variant, each in speedups.items() if each]
    return report


def _winners(options: Options) -> dict[Problem, dict[_Variant, Kernel]]:
    races = entrants(options)
    kernels.build_all([kernel for race in races.values() for kernel in race], options)
    best = {(problem, is_fast): kernels.winner(problem, race, options) for (problem, is_fast), race in races.items()}
    winners = {
        problem: {x: replace(best[problem, x.is_fast], spec=x.spec(options.dtype)) for x in _VARIANTS}
        for problem in options.problems
    }
    kernels.build_all([kernel for each in winners.values() for kernel in each.values()], options)
    return winners


def _race(problem: Problem, winners: dict[_Variant, Kernel], options: Options, report: Report) -> dict[str, Time]:
    """All variants at once, over the same copies of one weight."""
    a, b = RandomOperands(GemmSpec(options.dtype, operands="fp8"), DEVICE)(problem)
    contenders: dict[str, timer.Contender] = {}
    for variant, kernel in winners.items():
        scales = variant.scales(problem)
        reference = Reference(kernel.spec, a, b, *scales)
        theirs = partial(torch._scaled_mm, out_dtype=TORCH_DTYPES[options.dtype], use_fast_accum=variant.is_fast)
        matmuls: dict[str, Matmul] = {f"ours, {variant}": kernels.launching(kernel)}
        if refusal := refusal_of(partial(theirs, a, b, *scales)):
            report.summary.append(f"torch refuses {problem}, {variant}: {refusal}")
        else:
            matmuls[f"torch, {variant}"] = theirs
        for name, matmul in matmuls.items():
            poison_next(problem[:2], TORCH_DTYPES[options.dtype])
            reference.check(name, matmul(a, b, *scales))
            contenders[name] = partial(_with_weight, matmul, a, scales)
    copies = timer.weight_copies([b], problem.m)
    return median_us({name: (contender, copies) for name, contender in contenders.items()}, options)


def _with_weight(matmul: Matmul, a: torch.Tensor, scales: list[torch.Tensor], b: torch.Tensor) -> torch.Tensor:
    return matmul(a, b, *scales)
