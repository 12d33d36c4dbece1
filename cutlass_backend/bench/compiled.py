"""What a user of torch.compile gets: with every backend on, and with a symbolic M."""

import torch

from cutlass_backend.bench.harness import Case, Matmul, compiled, dense_matmul, describe_speedups, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure
from cutlass_backend.inductor.tokens import TOKEN
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import GemmSpec, Problem, WeightFormat, WeightType
from cutlass_backend.spec.formats import INT4_GROUP_SIZE, usual_format
from cutlass_backend.weights.op import mixed_mm

_ALL_BACKENDS = f"ATEN,TRITON,{TOKEN}"
_FIRST_M, _LATER_M = 2048, 8


def against_eager(options: Options) -> Report:
    report = Report(f"{_ALL_BACKENDS} against eager", ["M x N x K", "winner", "eager us", "compiled us", "speed-up"])
    for problem in options.problems:
        options.announce(f"compiling {problem}")
        case, matmul = Case(problem, GemmSpec(options.dtype)), compiled(dense_matmul, _ALL_BACKENDS)
        eager_us, compiled_us = median_us(case.enter({"eager": torch.mm, "compiled": matmul}), options).values()
        _, ours = our_launches(lambda: matmul(case.a, *case.weight))  # noqa: B023
        described = {"op": "compiled", "work": problem, "dtype": options.dtype, "kernel": ", ".join(ours)}
        figure = Figure.against({"eager": eager_us}, compiled_us, **described)
        times = f"{eager_us:.1f}", f"{compiled_us:.1f}", f"{figure.speedup:.3f}"
        report.add([str(problem), "ours" if ours else "ATen or Triton", *times], figure)
    report.summary.append(describe_speedups("All shapes", report.speedups))
    return report


def symbolic_m(options: Options, matmul: Matmul = dense_matmul, weights: WeightFormat | None = None) -> Report:
    title = f"A graph first seen at M = {_FIRST_M}, against one tuned for M = {_LATER_M} ({weights or 'dense'})"
    report = Report(title, ["M x N x K", "static us", "dynamic us", "dynamic / static"])
    spec = GemmSpec(options.dtype, weights=weights)
    for n, k in dict.fromkeys(problem[1:3] for problem in options.problems):
        problem = Problem(_LATER_M, n, k)
        options.announce(f"compiling {problem}")
        first, dynamic = Case(Problem(_FIRST_M, n, k), spec), compiled(matmul, _ALL_BACKENDS)
        torch._dynamo.mark_dynamic(first.a, 0)
        dynamic(first.a, *first.weight)

        case, static = Case(problem, spec), compiled(matmul, _ALL_BACKENDS)
        static(case.a, *case.weight)
        with torch.compiler.set_stance("fail_on_recompile"):
            static_us, dynamic_us = median_us(case.enter({"static": static, "dynamic": dynamic}), options).values()
        op = f"{weights.dtype if weights else 'dense'}, symbolic M"
        figure = Figure.against({"static": static_us}, dynamic_us, op=op, work=problem, dtype=options.dtype)
        report.add([str(problem), f"{static_us:.1f}", f"{dynamic_us:.1f}", f"{dynamic_us / static_us:.3f}"], figure)
    return report


def symbolic_m_int4(options: Options) -> Report:
    return symbolic_m(options, _int4_matmul, usual_format(WeightType.INT4, options.dtype))


def _int4_matmul(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = mixed_mm(a, b, scales, points, None, None, INT4_GROUP_SIZE)
    return out
