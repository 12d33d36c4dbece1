"""What a user of torch.compile gets: with every backend on, and with a symbolic M."""

import torch

from cutlass_backend.bench.harness import Case, compiled_matmul, describe_speedups
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.inductor.tokens import TOKEN
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.spec import Problem

_ALL_BACKENDS = f"ATEN,TRITON,{TOKEN}"
_FIRST_M, _LATER_M = 2048, 8


def against_eager(options: Options) -> Report:
    report = Report(f"{_ALL_BACKENDS} against eager", ["M x N x K", "winner", "eager us", "compiled us", "speed-up"])
    speedups = []
    for problem in options.problems:
        options.announce(f"compiling {problem}")
        case, compiled = Case(problem, options), compiled_matmul(_ALL_BACKENDS)
        eager_us, compiled_us = case.time({"eager": torch.mm, "compiled": compiled}).values()
        _, ours = our_launches(lambda: compiled(case.a, case.b))  # noqa: B023
        speedups.append(eager_us / compiled_us)
        times = f"{eager_us:.1f}", f"{compiled_us:.1f}", f"{speedups[-1]:.3f}"
        report.rows.append([str(problem), "ours" if ours else "ATen or Triton", *times])
    report.summary.append(describe_speedups("All shapes", speedups))
    return report


def symbolic_m(options: Options) -> Report:
    title = f"A graph first seen at M = {_FIRST_M}, against one tuned for M = {_LATER_M}"
    report = Report(title, ["M x N x K", "static us", "dynamic us", "dynamic / static"])
    for n, k in dict.fromkeys(problem[1:] for problem in options.problems):
        problem = Problem(_LATER_M, n, k)
        options.announce(f"compiling {problem}")
        first, dynamic = Case(Problem(_FIRST_M, n, k), options), compiled_matmul(_ALL_BACKENDS)
        torch._dynamo.mark_dynamic(first.a, 0)
        dynamic(first.a, first.b)

        case, static = Case(problem, options), compiled_matmul(_ALL_BACKENDS)
        static(case.a, case.b)
        with torch.compiler.set_stance("fail_on_recompile"):
            static_us, dynamic_us = case.time({"static": static, "dynamic": dynamic}).values()
        report.rows.append([str(problem), f"{static_us:.1f}", f"{dynamic_us:.1f}", f"{dynamic_us / static_us:.3f}"])
    return report
