"""Compile time, measured in fresh processes with caches of their own."""

import json
import os
import sys
import tempfile
from typing import Any

from cutlass_backend import settings
from cutlass_backend.bench.child import output_of
from cutlass_backend.bench.report import Options, Report


def run(options: Options) -> Report:
    problem = options.problems[len(options.problems) // 2]
    title = f"Compile time for {problem}, on {len(os.sched_getaffinity(0))} cores"
    report = Report(title, ["process", "seconds", "kernels built", "races timed"])

    def measure(label: str, task: str, caches: str) -> None:
        options.announce(label)
        result = _in_new_process([task, options.dtype, *map(str, problem)], caches)
        report.rows.append([label, f"{result['seconds']:.1f}", str(result["built"]), str(result["timed"])])

    for task, label in [
        ("build", "one kernel on one core, slowest of three"),
        ("aten", "cold, ATen alone"),
        ("dynamic", "cold, with our backend, symbolic M"),
        ("static", "cold, with our backend"),
    ]:
        with tempfile.TemporaryDirectory() as caches:
            measure(label, task, caches)
            if task == "static":
                measure("warm, with our backend", task, caches)
    return report


def _in_new_process(arguments: list[str], caches: str) -> Any:
    variables = (settings.cache_dir.variable, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    directories = {variable: os.path.join(caches, variable) for variable in variables}
    command = [sys.executable, "-m", "cutlass_backend.bench.startup_child", *arguments]
    return json.loads(output_of(command, directories).splitlines()[-1])
