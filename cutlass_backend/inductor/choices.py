"""Our rows in the AUTOTUNE table, and the code that a winner leaves in the wrapper."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import isfinite
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.kernel.mm import aten_mm
from torch._inductor.lowering import empty_strided
from torch._inductor.select_algorithm import ExternKernelCaller
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.autotune import jobs
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.tuner import Tuner, Tuning
from cutlass_backend.inductor import graph_cache, tokens
from cutlass_backend.inductor.site import Site, is_deterministic
from cutlass_backend.jit import cache
from cutlass_backend.kernels import Kernel, Plan, registry
from cutlass_backend.kernels.kernel import name_of
from cutlass_backend.runtime import dispatch, validation
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import torch_dtype

_started_by_graph: WeakKeyDictionary[object, set[Kernel]] = WeakKeyDictionary()


class Row(ExternKernelCaller):
    """Inductor treats only this base class as a library call, with no fusion and no template."""

    is_spare = False  # a spare is not timed, and runs only if all else fails
    runs_our_kernels = False

    def __init__(self, name: str, site: Site) -> None:
        # The base's own __init__ needs a function registered in `extern_kernels`, which a new process would lack.
        ir.ChoiceCaller.__init__(self, name, site.inputs, site.layout, description="")
        self.site = site
        self.choice, self.kwargs, self.has_out_variant, self.gm, self.bmreq = aten_mm, {}, True, None, None

    def __str__(self) -> str:
        return self.name

    def call_name(self) -> str:
        return self.name

    def hash_key(self) -> str:
        return self.name

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "cutlass_plugin", "kernel_call_name": self.name}

    def prepare(self) -> None:
        """Runs before the race takes its lock and allocates its tensors."""

    def to_callable(self) -> Callable[..., None]:
        """A function of `(*inputs, out)` that does the whole job once, on the current stream."""
        raise NotImplementedError

    def benchmark(self, *inputs: Any, out: torch.Tensor) -> float:
        return ir.ChoiceCaller.benchmark(self, *inputs, out=out)


class Choice(Row):
    """A row that is one call to our kernels."""

    runs_our_kernels = True

    @property
    def plan(self) -> Plan:
        raise NotImplementedError

    def finished(self, time: float) -> bool:
        """Whether nothing failed on the way to this time."""
        return isfinite(time)

    def to_callable(self) -> Callable[..., None]:
        dispatcher = dispatch.Dispatcher(self.plan)
        return lambda *inputs, out: dispatcher(*self.site.operands(inputs), out=out)

    def output_node(self) -> Any:
        """The result, or a list of it and the matrices that the epilogue stores."""
        dtypes = [torch_dtype(store.dtype) for store in self.site.spec.epilogue.stores]
        size, strides = self.layout.size, self.layout.stride
        stores = [empty_strided(size, strides, dtype=dtype, device=self.site.device) for dtype in dtypes]
        result = ir.TensorBox.create(_PlanCall(self, stores))
        return [result, *stores] if stores else result


class KernelChoice(Choice):
    def __init__(self, site: Site, kernel: Kernel) -> None:
        super().__init__(kernel.name, site)
        self.kernel = kernel

    @property
    def plan(self) -> Plan:
        return Plan.single(self.kernel)


class RangeChoice(Choice):
    """For a symbolic M: one row that stands for a winner in each range."""

    def __init__(self, site: Site, tuner: Tuner) -> None:
        identity = cache.digest(tuner.job.problems, tuner.job.with_aten, [kernel.name for kernel in tuner.to_build])
        super().__init__(name_of(site.spec, tuner.gpu.arch, f"by_m_{identity[:8]}"), site)
        self._tuner = tuner

    @cached_property
    def tuning(self) -> Tuning:
        return self._tuner.tune(self.site.device)

    @property
    def plan(self) -> Plan:
        return self.tuning.plan

    def finished(self, time: float) -> bool:
        return self.tuning.used_preferred_kernels


class Entry(NamedTuple):
    choices: list[Choice]
    is_final: bool = False  # there is no race: the one choice runs, or ATen if there is none


def enter(site: Site, with_aten: bool) -> Entry:
    """Starts their builds. `with_aten` lets ATen win ranges of a symbolic M."""
    if is_deterministic() and site.rests_on_hints:
        graph_cache.skip_this_graph()  # or it would serve a process whose own hints rank another kernel first
    is_static = site.max_m is None
    way, problems, strides = (
        (Way.STATIC, [site.problem], site.strides) if is_static else (Way.SYMBOLIC, site.problems, ())
    )
    jobs.record(job := Job(way, site.spec, tuple(problems), with_aten, is_deterministic(), strides))
    return (_enter_static if is_static else _enter_symbolic)(site, Tuner(job, gpu_of(site.device)))


def _enter_static(site: Site, tuner: Tuner) -> Entry:
    """Unless a pin or deterministic mode decides, each kernel is a choice of its own, which Inductor has us time."""
    (search,) = tuner.searches.values()
    outcome = search.decide(site.device)
    if not (outcome.used_preferred_kernel if outcome else search.needs_timing):
        graph_cache.skip_this_graph()
    if outcome:
        return Entry([KernelChoice(site, outcome.kernel)] if outcome.kernel else [], is_final=True)
    kernels = validation.not_rejected(search.candidates(), site.device)
    _start_new_builds(kernels)
    return Entry([KernelChoice(site, kernel) for kernel in kernels])


def _start_new_builds(kernels: Sequence[Kernel]) -> None:
    """They overlap the rest of lowering, and Triton's compiles. Equal layers do not check the cache for them again."""
    started = _started_by_graph.setdefault(V.graph, set())
    registry.start_builds([kernel for kernel in kernels if kernel not in started])
    started.update(kernels)


def _enter_symbolic(site: Site, tuner: Tuner) -> Entry:
    tuner.start_builds()
    choice = RangeChoice(site, tuner)
    if tuner.needs_timing:
        return Entry([choice])
    if not choice.tuning.used_preferred_kernels:
        graph_cache.skip_this_graph()
    return Entry([choice] if choice.plan.kernels or not site.aten_takes_any_m else [], is_final=True)


def is_spare(choice: ir.ChoiceCaller) -> bool:
    if isinstance(choice, Row):
        return choice.is_spare
    return type(choice) is ExternKernelCaller and not tokens.aten_competes()


def in_tie_order(choices: Iterable[ir.ChoiceCaller]) -> list[ir.ChoiceCaller]:
    """Ours as the cost model ranks them, then the others as Inductor lists them."""
    return sorted(choices, key=lambda choice: not isinstance(choice, Choice))


class _PlanCall(ir.ExternKernelOut):
    """A call to a dispatcher that the wrapper binds when it is loaded. A torch op would cost more host time."""

    def __init__(self, choice: Choice, stores: list[ir.TensorBox]) -> None:
        plan = choice.plan
        if (V.graph.name or "").startswith("benchmark_"):  # a rival that is being timed, so nothing has won yet
            binding = f"Dispatcher(cutlass_plugin.Plan.loads({plan.dumps()!r}))"
        else:
            log.info(f"{choice.site.problem} runs {choice.name}" + (f" ({plan})" if len(plan.ranges) > 1 else ""))
            binding = f"{dispatch.bind.__name__}({plan.dumps()!r})"
        self._definition = f"{choice.name} = cutlass_plugin.{binding}"
        operands = [*choice.site.operands(choice.input_nodes), *stores]
        super().__init__(choice.layout, operands, python_kernel_name=choice.name)
        self.mutation_outputs += [ir.MutationOutput(ir.NoneLayout(device=x.get_device()), x, self) for x in stores]

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        root = wrapper
        while parent := getattr(root, "parent_wrapper", None):  # a subgraph's wrapper writes no header
            root = parent
        root.add_import_once(f"import {dispatch.__name__} as cutlass_plugin")
        root.add_import_once(self._definition)
        if self.get_name() in V.graph.removed_buffers:  # only a store is read after all, but the kernel writes both
            V.graph.removed_buffers.remove(self.get_name())
            wrapper.codegen_allocation(self)
        super().codegen(wrapper)
