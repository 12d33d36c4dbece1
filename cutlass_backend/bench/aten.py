"""Sections that time our FP8, batched, TF32 and int8 kernels against ATen's op for the same operands."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench import harness
from cutlass_backend.bench.harness import (
    DEVICE,
    Candidates,
    Case,
    Matmul,
    describe_speedups,
    kernel_figure,
    launching,
    median_us,
    refusal_of,
)
from cutlass_backend.bench.report import BATCHED, BATCHES, INT8_PRODUCTS, TF32_PRODUCTS, Options, Report
from cutlass_backend.bench.results import Time
from cutlass_backend.kernels import Kernel
from cutlass_backend.runtime.operands import TORCH_DTYPES, RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import DType, Epilogue, GemmSpec, Layout, Problem


class _Variant(NamedTuple):
    """A mode of `torch._scaled_mm`. Tensor-wise scales run on cuBLASLt, and row-wise ones on what ATen picks."""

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
_TENSOR_WISE = _VARIANTS[:2]


def scaled_mm_candidates(options: Options) -> Candidates[bool]:
    """By size and fast accumulation. Only tensor-wise kernels are tuned, and row-wise ones reuse their configs."""
    specs = {(problem, x.is_fast): x.spec(options.dtype) for problem in options.problems for x in _TENSOR_WISE}
    return harness.candidates(specs)


def scaled_mm(options: Options) -> Report:
    columns = [f"{variant}{figure}" for variant in _VARIANTS for figure in ("", " us")]
    title = "FP8 against torch._scaled_mm: the speed-up, then their time / ours"
    report = Report(title, ["M x N x K", *columns, "kernel", "fast kernel"])
    best = {(size, is_fast): x for size, is_fast, x in harness.autotune(scaled_mm_candidates(options), options)}
    winners = {
        problem: {x: replace(best[problem, x.is_fast], spec=x.spec(options.dtype)) for x in _VARIANTS}
        for problem in options.problems
    }
    harness.build_all([kernel for kernels in winners.values() for kernel in kernels.values()], options)

    speedups: dict[_Variant, list[float]] = defaultdict(list)
    for problem, kernels in winners.items():
        options.announce(f"comparing {problem}")
        us, cells = _time_variants(problem, kernels, options, report), []
        for variant in _VARIANTS:
            ours, theirs = us[f"ours, {variant}"], us.get(f"torch, {variant}")
            if theirs:
                speedups[variant].append(theirs / ours)
                report.figures.append(kernel_figure(f"FP8, {variant}", problem, kernels[variant], ours, ATen=theirs))
            cells += [f"{theirs / ours:.3f}", f"{theirs:.1f} / {ours:.1f}"] if theirs else ["", f"- / {ours:.1f}"]
        report.rows.append([str(problem), *cells, *(str(kernels[variant].config) for variant in _TENSOR_WISE)])
    report.summary += [describe_speedups(str(variant).capitalize(), each) for variant, each in speedups.items() if each]
    return report


def _time_variants(
    problem: Problem, kernels: dict[_Variant, Kernel], options: Options, report: Report
) -> dict[str, Time]:
    """Times all variants together, over the same copies of one weight."""
    a, b = RandomOperands(GemmSpec(options.dtype, operands="fp8"), DEVICE)(problem)
    calls: dict[str, Matmul] = {}
    for variant, kernel in kernels.items():
        scales = variant.scales(problem)
        reference = Reference(kernel.spec, a, b, *scales)
        theirs = partial(torch._scaled_mm, out_dtype=TORCH_DTYPES[options.dtype], use_fast_accum=variant.is_fast)
        matmuls: dict[str, Matmul] = {f"ours, {variant}": launching(kernel)}
        if refusal := refusal_of(partial(theirs, a, b, *scales)):
            report.summary.append(f"torch refuses {problem}, {variant}: {refusal}")
        else:
            matmuls[f"torch, {variant}"] = theirs
        for name, matmul in matmuls.items():
            harness.poison_next(problem[:2], TORCH_DTYPES[options.dtype])
            reference.check(name, matmul(a, b, *scales))
            calls[name] = partial(_with_weight, matmul, a, scales)
    copies = timer.weight_copies([b], problem.m)
    return median_us({name: (call, copies) for name, call in calls.items()}, options)


def _with_weight(matmul: Matmul, a: torch.Tensor, scales: list[torch.Tensor], b: torch.Tensor) -> torch.Tensor:
    return matmul(a, b, *scales)


def bmm_candidates(options: Options) -> Candidates[str]:
    """By size and kind of GEMM."""
    given = [("bmm", Layout.COLUMN, problem._replace(batches=BATCHES)) for problem in options.problems]
    specs = {
        (problem, kind): GemmSpec(options.dtype, b_layout=layout, batched=True)
        for kind, layout, problem in (BATCHED if options.is_suite else given)
    }
    for problem in options.problems_or(TF32_PRODUCTS):
        specs[problem, "TF32"] = GemmSpec("fp32", tf32=True, batched=problem.batches > 1)
    for problem in options.problems_or(INT8_PRODUCTS):
        specs[problem, "int8"] = GemmSpec("fp32", operands="int8", out_dtype="int32")
    return harness.candidates(specs)


def bmm(options: Options) -> Report:
    columns = ["kind", "M x N x K x batches", "kernel", "ATen us", "ours us", "speed-up"]
    report = Report("bmm, TF32 and int8 against ATen", columns)
    for problem, kind, kernel in harness.autotune(bmm_candidates(options), options):
        case = Case(problem, kernel.spec)
        aten: Matmul = torch._int_mm if kernel.spec.operands else torch.matmul
        if refusal := refusal_of(partial(aten, case.a, *case.weight)):
            report.summary.append(f"torch refuses {problem}, {kind}: {refusal}")
            continue
        with _allowing_tf32():
            us = median_us(case.checked({"ATen": aten, "ours": launching(kernel)}), options)
        figure = kernel_figure(kind, problem, kernel, us["ours"], ATen=us["ATen"])
        report.add_timed([kind, problem, kernel.config], us.values(), figure)
    report.summary.append(describe_speedups("All shapes", report.speedups))
    return report


@contextmanager
def _allowing_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
