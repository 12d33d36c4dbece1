"""Our batched, TF32 and int8 kernels against ATen."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from cutlass_backend.bench import kernels
from cutlass_backend.bench.harness import DEVICE, Case, Matmul, describe_speedups, median_us, refusal_of
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.shapes import BATCHED, BATCHES, INT8_PRODUCTS, TF32_PRODUCTS
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import GemmSpec, Layout, Problem


def entrants(options: Options) -> dict[tuple[Problem, str], list[Kernel]]:
    """By size and kind."""
    given = [("bmm", Layout.COLUMN, problem._replace(batches=BATCHES)) for problem in options.problems]
    specs = {
        (problem, kind): GemmSpec(options.dtype, b_layout=layout, batched=True)
        for kind, layout, problem in (BATCHED if options.is_suite else given)
    }
    for problem in options.problems_or(TF32_PRODUCTS):
        specs[problem, "TF32"] = GemmSpec("fp32", tf32=True, batched=problem.batches > 1)
    for problem in options.problems_or(INT8_PRODUCTS):
        specs[problem, "int8"] = GemmSpec("fp32", operands="int8", out_dtype="int32")
    return {(problem, kind): registry.candidates(x, problem, gpu_of(DEVICE)) for (problem, kind), x in specs.items()}


def run(options: Options) -> Report:
    report = Report(
        "bmm, TF32 and int8 against ATen", ["kind", "M x N x K x batches", "kernel", "ATen us", "ours us", "speed-up"]
    )
    races = entrants(options)
    kernels.build_all([kernel for race in races.values() for kernel in race], options)
    for (problem, kind), race in races.items():
        kernel = kernels.winner(problem, race, options)
        case = Case(problem, kernel.spec)
        aten: Matmul = torch._int_mm if kernel.spec.operands else torch.matmul
        if refusal := refusal_of(partial(aten, case.a, *case.weight)):
            report.summary.append(f"torch refuses {problem}, {kind}: {refusal}")
            continue
        with _allowing_tf32():
            theirs, ours = median_us(case.enter({"ATen": aten, "ours": kernels.launching(kernel)}), options).values()
        figure = kernels.figure(kind, problem, kernel, ours, ATen=theirs)
        times = f"{theirs:.1f}", f"{ours:.1f}", f"{figure.speedup:.3f}"
        report.add([kind, str(problem), str(kernel.config), *times], figure)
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
