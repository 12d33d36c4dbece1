"""What an eager call loses by running the cost model's choice, with no timing."""

from cutlass_backend.autotune import on_demand
from cutlass_backend.bench import kernels
from cutlass_backend.bench.harness import DEVICE, Case, describe_speedups, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec.ops import usual_spec

_OPS = ("dense", "int4", "int8", "fp8", "sparse")


def run(options: Options) -> Report:
    columns = ["op", "M x N x K", "untuned", "tuned", "untuned us", "tuned us", "speed-up"]
    report, gpu = Report("The cost model's choice against the tuned winner", columns), gpu_of(DEVICE)
    for op in _OPS:
        spec = usual_spec(op, options.dtype)
        choices = {x: on_demand.entrants_of(spec, x, gpu, False).candidates()[0] for x in options.problems}
        kernels.build_all(list(choices.values()), options)
        for problem, tuned in kernels.winners(spec, options):
            untuned = choices[problem]
            both = {"untuned": kernels.launching(untuned), "tuned": kernels.launching(tuned)}
            us = median_us(Case(problem, spec).enter(both), options)
            figure = kernels.figure(op, problem, untuned, us["untuned"], tuned=us["tuned"])
            times = [f"{time:.1f}" for time in us.values()]
            row = [op, str(problem), str(untuned.config), str(tuned.config), *times, f"{figure.speedup:.3f}"]
            report.add(row, figure)
        report.summary.append(describe_speedups(op, report.speedups[-len(choices) :]))
    return report
