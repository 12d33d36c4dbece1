"""Whether a standalone program reports the time that the other sections do, and how soon it is ready."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from cutlass_backend import reproduce, settings
from cutlass_backend.bench import kernels
from cutlass_backend.bench.child import output_of
from cutlass_backend.bench.harness import Case, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.kernels import Kernel
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.ops import OPS, usual_spec


def run(options: Options) -> Report:
    columns = ["op", "M x N x K", "bench us", "program us", "ratio", "spaced, over the tuner's", "of tolerance"]
    report = Report("Standalone programs against bench", columns)
    for op in OPS:
        ratios = []
        for problem, kernel in kernels.winners(usual_spec(op, options.dtype), options):
            entrants = kernels.with_cublas(kernel, Case(problem, kernel.spec), Case(problem, GemmSpec(options.dtype)))
            ours = median_us(entrants, options)["ours"]
            del entrants
            result = _program_result(kernel, problem, options.rounds)
            ratios.append(result["us"] / ours)
            shares = ratios[-1], result["spaced_us"] / result["tuner_us"], result["worst_share_of_tolerance"]
            report.rows.append([op, str(problem), f"{ours:.1f}", f"{result['us']:.1f}", *(f"{x:.3f}" for x in shares)])
        seconds = _cold_seconds(op, options.problems[0])
        report.summary.append(f"{op}: {min(ratios):.3f} to {max(ratios):.3f} of bench's time; ready in {seconds:.1f} s")
    return report


def _program_result(kernel: Kernel, problem: Problem, rounds: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        program = reproduce.repro(kernel, folder, shape=problem)
        return json.loads(output_of([str(program), "--json", "--rounds", str(rounds)]))


def _cold_seconds(op: str, problem: Problem) -> float:
    """The whole command, on an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--op", op, "--shape", str(problem), "--out", str(Path(scratch, "out"))]
        start = time.perf_counter()
        output_of([sys.executable, "-m", "cutlass_backend", "repro", *options], {settings.cache_dir.variable: scratch})
        return time.perf_counter() - start
