"""The section that times every weight format against cuBLAS, over the linear layers of three models."""

from collections.abc import Iterator, Sequence

import torch

from cutlass_backend.bench import harness
from cutlass_backend.bench.harness import Candidates, Case
from cutlass_backend.bench.report import LINEAR_FORMATS, MODEL_LINEARS, Options, Report, linear_means
from cutlass_backend.bench.results import Figure
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.ops import usual_spec


def every_format(options: Options) -> Iterator[Report]:
    """A report for each model, then the means over all of them."""
    models = MODEL_LINEARS if options.is_suite else {"The given shapes": tuple(dict.fromkeys(options.problems))}
    specs = {label: usual_spec(op, options.dtype) for label, op in LINEAR_FORMATS.items()}
    choices = harness.candidates({(x, label): specs[label] for own in models.values() for x in own for label in specs})
    harness.build_all([kernel for kernels in choices.values() for kernel in kernels], options)

    figures: list[Figure] = []
    for model, problems in models.items():
        title = f"{model}: speed-up over cuBLAS in {options.dtype}, and our us"
        report = Report(title, ["M x N x K", "cuBLAS us", *specs])
        for problem in problems:
            try:
                _add_row(report, problem, choices, options)
            except CutlassBackendError as error:
                report.failures.append(f"{problem}: {error}")
        report.summary += _summary(report.figures)
        figures += report.figures
        yield report
    if len(models) > 1:
        yield Report("", [], summary=[f"Over {', '.join(models)}:", *_summary(figures)])


def _add_row(report: Report, problem: Problem, choices: Candidates[str], options: Options) -> None:
    # All are tuned first, since the autotuner needs the memory that the copies of the weights will take.
    winners = {label: harness.winner(problem, choices[problem, label], options) for label in LINEAR_FORMATS}
    timed = Case(problem, GemmSpec(options.dtype)).checked({"cuBLAS": torch.mm})
    for label, kernel in winners.items():
        timed |= Case(problem, kernel.spec).checked({label: harness.launching(kernel)})
    us = harness.median_us(timed, options)
    figures = [harness.kernel_figure(x, problem, kernel, us[x], cuBLAS=us["cuBLAS"]) for x, kernel in winners.items()]
    report.rows.append([str(problem), f"{us['cuBLAS']:.1f}", *(f"{x.speedup:.3f} ({x.us:.1f})" for x in figures)])
    report.figures += figures


def _summary(figures: Sequence[Figure]) -> Iterator[str]:
    for label, (means, worst) in linear_means(figures).items():
        listed = ", ".join(f"{mean:.3f} at M = {m}" for m, mean in means.items())
        yield f"{label}: geometric means {listed}; worst {worst.speedup:.3f} at {worst.work}"
