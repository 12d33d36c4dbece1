"""Compile time, measured in fresh processes with caches of their own.

As a program, this makes one measurement and prints its cost as JSON: `startup TASK DTYPE M N K`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import torch

from cutlass_backend import settings
from cutlass_backend.autotune import timer
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.inductor.backend import backend
from cutlass_backend.jit import build
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem

COST_COLUMNS = ("seconds", "kernels built", "autotuning runs")
_ATEN = "cold, ATen alone"


def output_of(command: list[str], variables: dict[str, str] | None = None) -> str:
    child = subprocess.run(command, env=os.environ | (variables or {}), capture_output=True, text=True, check=False)
    if child.returncode:
        raise CutlassBackendError(f"a measuring process failed:\n{child.stdout}{child.stderr}")
    return child.stdout


def private_caches(root: str) -> dict[str, str]:
    """The variables that put our cache, Inductor's and Triton's under `root`."""
    variables = (settings.cache_dir.variable, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {variable: os.path.join(root, variable) for variable in variables}


class Cost(NamedTuple):
    """What a compile took."""

    seconds: float
    built: int  # how many of our kernels were built
    timed: int  # how many times our autotuner timed its choices

    def cells(self) -> list[str]:
        return [f"{self.seconds:.1f}", str(self.built), str(self.timed)]


def cost_of(work: Callable[[], object]) -> Cost:
    with _counting(build, "_compile") as builds, _counting(timer, "time_rounds") as timings:
        start = perf_counter()
        work()
        return Cost(perf_counter() - start, len(builds), len(timings))


@contextmanager
def _counting(module: object, name: str) -> Iterator[list[str]]:
    """Yields a list that grows by one at each call of the function, from any thread."""
    function, calls = getattr(module, name), list[str]()

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(name)
        return function(*args, **kwargs)

    with replaced(module, name, counted):
        yield calls


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a module or an instance for the length of the block."""
    before = vars(owner).get(name)  # None for a method, which comes from the class
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def compile_time(options: Options) -> Report:
    problem = options.problems[len(options.problems) // 2]
    report = Report(f"Compile time for {problem}, on {len(os.sched_getaffinity(0))} cores", ["process", *COST_COLUMNS])
    times: dict[str, Time] = {}

    def measure(label: str, task: str, caches: str) -> None:
        options.announce(label)
        command = [sys.executable, "-m", __name__, task, options.dtype, *map(str, problem)]
        cost = Cost(*json.loads(output_of(command, private_caches(caches)).splitlines()[-1]))
        report.rows.append([label, *cost.cells()])
        times[label] = Time.once(cost.seconds)

    for task, label in [
        ("build", "one kernel on one core, mean of eight"),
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


def _build_on_one_core(spec: GemmSpec, problem: Problem) -> Cost:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    kernels = registry.candidates(spec, problem, Gpu(), count=8, family=Family.LEAN)
    cost = cost_of(lambda: list(map(registry.build, kernels)))  # the first also parses the headers
    return cost._replace(seconds=cost.seconds / len(kernels))


def _first_call(task: str, spec: GemmSpec, problem: Problem) -> Cost:
    a, b = RandomOperands(spec, torch.device("cuda"))(problem)
    expected = a @ b  # also keeps cuBLAS's start-up out of the measurement
    if task == "dynamic":
        torch._dynamo.maybe_mark_dynamic(a, 0)
    compiled = torch.compile(lambda a, b: a @ b, backend="inductor" if task == "aten" else backend)
    cost = cost_of(lambda: compiled(a, b))
    torch.testing.assert_close(compiled(a, b), expected, rtol=0.02, atol=0.02 * problem.k**0.5)
    return cost


def main(task: str, dtype: str, *extents: str) -> None:
    spec, problem = GemmSpec(dtype), Problem(*map(int, extents))
    print(json.dumps(_build_on_one_core(spec, problem) if task == "build" else _first_call(task, spec, problem)))


if __name__ == "__main__":
    main(*sys.argv[1:])
