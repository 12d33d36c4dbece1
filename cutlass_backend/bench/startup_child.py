"""One measurement for startup.py: `startup_child TASK DTYPE M N K`. Prints its cost as a line of JSON."""

import json
import os
import sys
from functools import partial

import torch

from cutlass_backend.bench.cost import Cost, cost_of
from cutlass_backend.inductor.backend import backend
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.spec import Family, GemmSpec, Gpu, Problem


def _build_on_one_core(spec: GemmSpec, problem: Problem) -> Cost:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    kernels = registry.candidates(spec, problem, Gpu(), count=3, family=Family.LEAN)
    return max(cost_of(partial(registry.build, kernel)) for kernel in kernels)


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
