"""One measurement for startup.py: `startup_child TASK DTYPE M N K`. Prints a line of JSON."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from unittest import mock

from cutlass_backend import families
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem
from cutlass_backend.toolchain import build


def _seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def _build_on_one_core(spec: GemmSpec, problem: Problem) -> tuple[float, int]:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    kernels = families.candidates(spec, problem, Gpu(), count=3, family=Family.LEAN)
    return max(_seconds(partial(families.build, kernel)) for kernel in kernels), 0


def _first_call(task: str, spec: GemmSpec, problem: Problem) -> tuple[float, int]:
    import torch

    from cutlass_backend.inductor.backend import backend
    from cutlass_backend.runtime.operands import RandomOperands
    from cutlass_backend.tuning import timer

    a, b = RandomOperands(spec, torch.device("cuda"))(problem)
    expected = a @ b  # also keeps cuBLAS's start-up out of the measurement
    if task == "dynamic":
        torch._dynamo.maybe_mark_dynamic(a, 0)
    compiled = torch.compile(lambda a, b: a @ b, backend="inductor" if task == "aten" else backend)
    with mock.patch.object(timer, "race", wraps=timer.race) as race:
        seconds = _seconds(lambda: compiled(a, b))
    torch.testing.assert_close(compiled(a, b), expected, rtol=0.02, atol=0.02 * problem.k**0.5)
    return seconds, race.call_count


def main(task: str, dtype: str, *extents: str) -> None:
    spec, problem = GemmSpec(dtype), Problem(*map(int, extents))
    with mock.patch.object(build, "_compile", wraps=build._compile) as compiler:
        seconds, timed = _build_on_one_core(spec, problem) if task == "build" else _first_call(task, spec, problem)
    print(json.dumps({"seconds": seconds, "built": compiler.call_count, "timed": timed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
