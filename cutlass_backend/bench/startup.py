"""Compile time, measured in fresh processes with caches of their own."""

import json
import os
import sys
import tempfile

from cutlass_backend.bench.child import output_of, private_caches
from cutlass_backend.bench.cost import COLUMNS, Cost
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time

_ATEN = "cold, ATen alone"


def run(options: Options) -> Report:
    problem = options.problems[len(options.problems) // 2]
    report = Report(f"Compile time for {problem}, on {len(os.sched_getaffinity(0))} cores", ["process", *COLUMNS])
    times: dict[str, Time] = {}

    def measure(label: str, task: str, caches: str) -> None:
        options.announce(label)
        command = [sys.executable, "-m", "cutlass_backend.bench.startup_child", task, options.dtype, *map(str, problem)]
        cost = Cost(*json.loads(output_of(command, private_caches(caches)).splitlines()[-1]))
        report.rows.append([label, *cost.cells()])
        times[label] = Time.once(cost.seconds)

    for task, label in [
        ("build", "one kernel on one core, slowest of three"),
        ("aten", _ATEN),
        ("dynamic", "cold, with our backend, symbolic M"),
        ("static", "cold, with our backend"),
    ]:
        with tempfile.TemporaryDirectory() as caches:
            measure(label, task, caches)
            if task == "static":
                measure("warm, with our backend", task, caches)
    aten = {_ATEN: times.pop(_ATEN)}
    for label, time in times.items():
        report.figures.append(Figure.against(aten, time, op=label, work=f"compiling {problem}", dtype=options.dtype))
    return report
