"""Puts a plan, with its kernels, into Inductor's C++ wrapper, for `cpp_wrapper` and for AOTInductor's packages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._inductor import config
from torch._inductor.virtualized import V

from cutlass_backend import settings, templates
from cutlass_backend.errors import LaunchError
from cutlass_backend.kernels import Kernel, Plan, registry
from cutlass_backend.runtime import validation
from cutlass_backend.runtime.launcher import FLAG_PDL
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.tensors import tensors_of

_BYTES_PER_LINE = 1024
# Digits are escaped too, so that none can run on from an escape before it.
_IN_C_STRING = [chr(x) if bytes([x]).isalpha() else f"\\{x:o}" for x in range(256)]
_defined: WeakKeyDictionary[object, set[str | Kernel]] = WeakKeyDictionary()  # for each wrapper


def callee(name: str) -> str:
    """Inductor calls a function by its own name only if that looks like one of torch's C shims."""
    return f"aoti_torch_{name}"


def always_aligned(spec: GemmSpec, operands: Sequence[Any]) -> bool:
    """Whether `a` and `b` suit the kernels at every size. C++ has no ATen fallback for any at which they do not."""
    return all(
        step.is_number or V.graph.sizevars.statically_known_multiple_of(step, spec.alignment // x.get_dtype().itemsize)
        for x in operands[:2]
        for step in map(sympy.sympify, [x.get_layout().offset, *x.get_stride()])
    )


def define(wrapper: Any, name: str, plan: Plan, problem: Problem, device: torch.device) -> None:
    """Defines `callee(name)`, for a plan that leaves no range to ATen."""
    defined = _defined.setdefault(wrapper, set())
    if name in defined:
        return
    spec, new = plan.spec, [kernel for kernel in plan.kernels if kernel not in defined]
    registry.start_builds(new)
    sizes = {kernel: problem._replace(m=min(problem.m, max_m)) for max_m, kernel in plan.ranges[:-1]}
    for kernel in new:  # a winner may have come from a cache, and C++ cannot validate it before its first launch
        if not validation.may_run(kernel, sizes.get(kernel, problem), device):
            raise LaunchError(f"{kernel.name} won autotuning, but is now denied or fails validation; compile again")
    roles = tensors_of(spec, problem)
    text = templates.render(
        "cpp_wrapper/definitions.jinja",
        is_first=not defined,
        libraries={kernel.name: _string_lines(registry.build(kernel).read_bytes()) for kernel in new},
        name=callee(name),
        plan=plan,
        built_for=f"{torch.cuda.get_device_name(device)} ({plan.kernels[0].arch})",
        flags=FLAG_PDL if settings.pdl() else 0,
        offsets=next((place for place, role in enumerate(roles) if role.name == "offsets"), 0),
        varies=[role.varies for role in roles],
    )
    wrapper.header.splice(text)
    defined.update([name, *new])
    # On another kind of GPU, our message then comes before a Triton kernel's bare error code.
    if V.graph.aot_mode and not getattr(V.graph, "is_dual_wrapper_mode", False):
        wrapper.lines.insert(0, f"{callee(name)}.load(this->device_idx_);")


def _string_lines(data: bytes) -> list[str]:
    starts = range(0, len(data), _BYTES_PER_LINE)
    return [data[x : x + _BYTES_PER_LINE].decode("latin-1").translate(_IN_C_STRING) for x in starts]


@contextmanager
def python_wrapper() -> Iterator[None]:
    """Gives a subgraph that is compiled only to be timed a Python wrapper, which builds sooner and can be called."""
    graph = V.graph
    was_cpp, was_aot = graph.cpp_wrapper, graph.aot_mode
    graph.cpp_wrapper = graph.aot_mode = False
    patches = {"cpp_wrapper": False, "triton.autotune_at_compile_time": False, "triton.store_cubin": False}
    try:
        with config.patch(patches if was_cpp else {}), V.set_aot_compilation(False):
            yield
    finally:
        graph.cpp_wrapper, graph.aot_mode = was_cpp, was_aot
