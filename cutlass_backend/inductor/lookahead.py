"""Lists a graph's GEMMs before Inductor lowers it: to start their builds early, and for `cutlass_backend.warm`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from cutlass_backend.autotune.jobs import Way
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import unfused
from cutlass_backend.inductor.backend import backend
from cutlass_backend.inductor.fused_op import FusedSpec, Pattern, fused_gemm
from cutlass_backend.inductor.matcher import GEMM_OPS, match_gemm
from cutlass_backend.inductor.specs import job_for, symbolic_problems
from cutlass_backend.inductor.views import upper_bound, value
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Problem


class GraphGemm(NamedTuple):
    fused: FusedSpec
    problem: Problem
    max_m: float | None  # None unless M is symbolic
    device: torch.device

    def tuners(self) -> list[Tuner]:
        """Those that `backend="cutlass"` will run for it. Raises UnsupportedError."""
        spec, gpu = self.fused.spec, gpu_of(self.device)
        way = Way.SYMBOLIC if self.max_m else Way.STATIC
        problems = symbolic_problems(spec, self.problem, self.max_m) if self.max_m else [self.problem]
        with_aten = self.fused.pattern is not Pattern.PACKED
        tuner = Tuner(job_for(way, spec, problems, with_aten), gpu)
        if self.max_m or not tuner.needs_timing:
            return [tuner]
        return [tuner, *unfused.kernel_tuners(self.fused, self.problem, gpu).values()]


def gemms_in(graph: Graph) -> list[GraphGemm]:
    """The distinct GEMMs that we can run, in the graph's order."""
    nodes = (node for op in [*GEMM_OPS, fused_gemm] for node in graph.find_nodes(op="call_function", target=op))
    found = []
    for node in sorted(nodes):
        with suppress(UnsupportedError):
            matched = match_gemm(node)
            max_m = upper_bound(matched.extents[-2])
            if not (max_m and matched.fused.spec.batched):  # only lowering knows which sizes then follow M
                found.append(GraphGemm(matched.fused, matched.problem, max_m, value(matched.result).device))
    return list(dict.fromkeys(found))


def start_builds(graph: Graph) -> None:
    """Building and validating the kernels of all of a graph's GEMMs then overlaps Inductor's own work."""
    for gemm in gemms_in(graph):
        with suppress(UnsupportedError):
            for tuner in gemm.tuners():
                tuner.prepare(gemm.device)


class _Listed(BaseException):
    """Ends a compile. Inductor would report an Exception as a failure."""


def trace(work: Callable[[], object]) -> list[GraphGemm]:
    """The GEMMs that compiling `work` with static shapes would give. It runs once, as it would without compiling."""
    found: list[GraphGemm] = []

    def note_and_stop(graph: Graph) -> None:
        found.extend(gemms_in(graph))
        raise _Listed

    def compile_until_listed(module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        eager = GraphModule(module, module.graph.__deepcopy__())  # Inductor's passes change the original
        with suppress(_Listed):
            backend(module, example_inputs, options={"post_grad_custom_post_pass": note_and_stop})
        return eager.forward

    def call() -> object:
        return work()

    call.__code__ = call.__code__.replace()  # Dynamo limits how often it compiles one code object
    with _forgetting_compiles():
        torch.compile(call, backend=compile_until_listed, dynamic=False)()
    return list(dict.fromkeys(found))


@contextmanager
def _forgetting_compiles() -> Iterator[None]:
    """After a graph break, Dynamo compiles the model's own functions, and those compiles would use up its limit."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo.convert_frame import input_codes

    def counts() -> dict[int, tuple[CodeType, int]]:
        codes = filter(None, [reference() for reference in input_codes.seen])
        return {id(code): (code, len(_debug_get_cache_entry_list(code))) for code in codes}

    before = counts()
    try:
        yield
    finally:
        for key, (code, count) in counts().items():
            if count > before.get(key, (code, 0))[1]:
                reset_code(code)
