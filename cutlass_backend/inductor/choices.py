"""A GEMM in Inductor's IR, our autotune choices for it, and the call that a winner leaves in the wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import sympy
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
from cutlass_backend.autotune.pool import bounds
from cutlass_backend.autotune.tuner import Tuner, Tuning
from cutlass_backend.inductor import backend_list, cpp_wrapper, graph_cache
from cutlass_backend.inductor.specs import is_deterministic, job_for, symbolic_problems
from cutlass_backend.inductor.views import upper_bound
from cutlass_backend.jit import cache
from cutlass_backend.kernels import Kernel, Plan
from cutlass_backend.kernels.kernel import name_of
from cutlass_backend.runtime import dispatch, validation
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import Strided, Strides, torch_dtype, unless_usual
from cutlass_backend.spec import GemmSpec, Problem, WeightType

T = TypeVar("T")
# A model repeats its layers, and each distinct GEMM is ranked, looked up and tuned only once for a graph.
_decided: WeakKeyDictionary[object, dict[tuple[Job, torch.device], _Decision]] = WeakKeyDictionary()


@dataclass(frozen=True)
class LoweredGemm:
    """A GEMM in Inductor's IR. Every choice for it takes these inputs, and writes a result of this layout."""

    inputs: list[Any]
    layout: ir.Layout
    spec: GemmSpec
    problem: Problem  # with each symbolic size replaced by its hint
    max_m: float | None  # None unless M is symbolic
    order: Sequence[int] | None = None  # the index among `inputs` of each operand of a kernel, if the orders differ
    equal_to_m: Sequence[str] = ()  # which of "n" and "k" equal M in a batched GEMM, as in attention's scores

    @staticmethod
    def of(inputs: list[Any], layout: ir.Layout, spec: GemmSpec, order: Sequence[int] | None = None) -> LoweredGemm:
        """Takes K from `a`, any groups of rows from `b`, and the other sizes from the result's layout."""
        a, b = (inputs[index].get_size() for index in (order or [0, 1])[:2])
        *batch, m, n, k = map(V.graph.sizevars.simplify, [*b[: spec.grouped], *layout.size, a[-1]])
        equal_to_m = [name for name, size in [("n", n), ("k", k)] if size == m and spec.batched]
        return LoweredGemm(
            inputs, layout, spec, Problem(*ir_hints([m, n, k, *batch])), _upper_bound(m), order, equal_to_m
        )

    @property
    def device(self) -> torch.device:
        return self.layout.device

    @property
    def problems(self) -> list[Problem]:
        """For a symbolic M: the problem at which each range of M is tuned."""
        if not self.equal_to_m:
            return symbolic_problems(self.spec, self.problem, self.max_m or inf)
        problems = []
        for m in bounds(self.spec, 1, self.max_m or inf):
            problems.append(last := self.problem._replace(m=m, **dict.fromkeys(self.equal_to_m, m)))
            if m >= bounds(self.spec, m, batches=last.batches)[-1]:
                break
        return problems

    @property
    def strides(self) -> Strides:
        return unless_usual(self.spec, self.problem, [ir_hints(x.get_stride()) for x in self.operands(self.inputs)[:2]])

    @property
    def has_other_symbols(self) -> bool:
        """Whether a size other than M is symbolic."""
        *batch, _, n = self.layout.size
        a, b = (x.get_size() for x in self.operands(self.inputs)[:2])
        sizes = [*batch, n, a[-1], *b[: self.spec.grouped]]
        return any(_upper_bound(size) is not None for size in sizes)

    @property
    def aten_takes_any_m(self) -> bool:
        """`_int_mm` refuses 16 rows or fewer. Our dispatcher does not, even in the ranges that it leaves to ATen."""
        return self.spec.operands is not WeightType.INT8

    def operands(self, inputs: Sequence[T]) -> list[T]:
        """The inputs that a kernel takes, in its order."""
        return [inputs[index] for index in self.order] if self.order else list(inputs)


def ir_hints(expressions: Sequence[Any]) -> list[int]:
    return [int(hint) for hint in V.graph.sizevars.optimization_hints(expressions)]


def strided(node: ir.IRNode) -> Strided:
    """A buffer's sizes and strides. Symbolic ones are checked by their hints here, and by value at each launch."""
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        node.freeze_layout()  # a kernel is built for one order of strides
    # No guard holds an unaligned input to the offset that it first had, so it may start on any element.
    (offset,) = [1] if node.get_name() in V.graph.unaligned_buffers else ir_hints([node.get_layout().offset])
    return Strided(ir_hints(node.get_size()), ir_hints(node.get_stride()), offset)


def in_memory(x: Any) -> Any:
    node = ir.ExternKernel.realize_input(x)
    if isinstance(node, ir.TensorBox):  # a number, which has just become a constant buffer
        node = node.data
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        node.freeze_layout()
    return node


def _upper_bound(m: Any) -> float | None:
    return upper_bound(V.graph.sizevars.simplify(sympy.sympify(m)), V.graph.sizevars.shape_env)


class BaseChoice(ExternKernelCaller):
    """The base of our choices. Inductor treats an `ExternKernelCaller` as a library call, and fuses nothing into it."""

    is_fallback = False  # a fallback is not timed, and runs only if every other choice fails
    runs_our_kernels = False

    def __init__(self, name: str, lowered: LoweredGemm) -> None:
        # The base's own __init__ needs a function registered in `extern_kernels`, which a new process would lack.
        ir.ChoiceCaller.__init__(self, name, lowered.inputs, lowered.layout, description="")
        self.lowered = lowered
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
        """Runs before autotuning takes its lock and allocates its tensors."""

    def lower_bound(self) -> tuple[Callable[..., object], float] | None:
        """For a choice that is slow to compile: a function that does part of its work, and the least microseconds that
        the rest takes. If those lose together, the choice is never compiled."""
        return None

    def to_callable(self) -> Callable[..., None]:
        """A function of `(*inputs, out)` that does the whole job once, on the current stream."""
        raise NotImplementedError

    def benchmark(self, *inputs: Any, out: torch.Tensor) -> float:
        return ir.ChoiceCaller.benchmark(self, *inputs, out=out)


class PlanChoice(BaseChoice):
    """A choice that is one call to our kernels."""

    runs_our_kernels = True

    @property
    def plan(self) -> Plan:
        raise NotImplementedError

    def is_cacheable(self, time: float) -> bool:
        """Whether this time was measured without any failure, and so may be cached."""
        return isfinite(time)

    def to_callable(self) -> Callable[..., None]:
        dispatcher = dispatch.Dispatcher(self.plan)
        return lambda *inputs, out: dispatcher(*self.lowered.operands(inputs), out=out)

    def output_node(self) -> Any:
        """The result, or a list of it and the matrices that the epilogue or the prologue stores."""
        spec, k = self.lowered.spec, self.lowered.problem.k
        layouts = [(self.layout.size, self.layout.stride, store.dtype) for store in spec.epilogue.stores]
        if spec.prologue and spec.prologue.adds_residual:  # whose K is static
            layouts.append(([self.layout.size[0], k], [k, 1], spec.dtype))
        stores = [empty_strided(*x, dtype=torch_dtype(dtype), device=self.lowered.device) for *x, dtype in layouts]
        result = ir.TensorBox.create(_PlanCall(self, stores))
        return [result, *stores] if stores else result


class KernelChoice(PlanChoice):
    def __init__(self, lowered: LoweredGemm, kernel: Kernel) -> None:
        super().__init__(kernel.name, lowered)
        self.kernel = kernel

    @property
    def plan(self) -> Plan:
        return Plan.single(self.kernel)


class RangeChoice(PlanChoice):
    """For a symbolic M: one choice that dispatches to the best kernel for each range of M."""

    def __init__(self, lowered: LoweredGemm, decision: _Decision) -> None:
        super().__init__(decision.name, lowered)
        self._decision = decision

    @property
    def tuning(self) -> Tuning:
        return self._decision.tuning

    @property
    def plan(self) -> Plan:
        return self.tuning.plan

    def is_cacheable(self, time: float) -> bool:
        return self.tuning.used_preferred_kernels


class KernelChoices(NamedTuple):
    choices: list[PlanChoice]
    is_final: bool = False  # nothing is timed: the one choice runs, or ATen if there is none


def kernel_choices(lowered: LoweredGemm, with_aten: bool) -> KernelChoices:
    """Returns our choices for a GEMM, and starts building their kernels. `with_aten` lets ATen win ranges of M."""
    if V.graph.cpp_wrapper and (
        lowered.has_other_symbols or not cpp_wrapper.always_aligned(lowered.spec, lowered.operands(lowered.inputs))
    ):
        return _declined_in_cpp(lowered, "a size other than M is symbolic, or a stride may be misaligned")
    if is_deterministic() and lowered.has_other_symbols:
        graph_cache.skip_this_graph()  # another process may have other hints, and so rank another kernel first
    is_static = lowered.max_m is None
    way, problems, strides = (
        (Way.STATIC, [lowered.problem], lowered.strides) if is_static else (Way.SYMBOLIC, lowered.problems, ())
    )
    jobs.record(job := job_for(way, lowered.spec, problems, with_aten, strides))
    decided = _decided.setdefault(V.graph, {})
    if (key := (job, lowered.device)) not in decided:
        decided[key] = _Decision(*key)
    return (_static_choices if is_static else _symbolic_choices)(lowered, decided[key])


class _Decision:
    """What the equal GEMMs of a graph share. Their builds overlap the rest of lowering, and Triton's compiles."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.tuner, self._device = Tuner(job, gpu_of(device)), device
        self._is_in_cpp = V.graph.cpp_wrapper
        self.tuner.start_builds()

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The candidates for a static shape."""
        (search,) = self.tuner.searches.values()
        return validation.not_rejected(search.candidates(), self._device)

    @cached_property
    def name(self) -> str:
        job, kernels = self.tuner.job, self.tuner.to_build
        identity = cache.digest(job.problems, job.with_aten, [x.name for x in kernels], *["c++"] * self._is_in_cpp)
        return name_of(job.spec, self.tuner.gpu.arch, f"by_m_{identity[:8]}")

    @cached_property
    def tuning(self) -> Tuning:
        tuning = self.tuner.tune(self._device)
        # C++ cannot fall back to ATen, either for a range or for operands that a stock kernel refuses.
        return tuning.lean_only() if self._is_in_cpp else tuning


def _static_choices(lowered: LoweredGemm, decision: _Decision) -> KernelChoices:
    """Each kernel is a choice of its own, unless a pin or deterministic mode has decided already."""
    (search,) = decision.tuner.searches.values()
    outcome = decision.tuner.decide(search, lowered.device)
    if not (outcome.used_preferred_kernel if outcome else search.needs_timing):
        graph_cache.skip_this_graph()
    if outcome:
        return KernelChoices([KernelChoice(lowered, outcome.kernel)] if outcome.kernel else [], is_final=True)
    return KernelChoices([KernelChoice(lowered, kernel) for kernel in decision.kernels])


def _symbolic_choices(lowered: LoweredGemm, decision: _Decision) -> KernelChoices:
    choice = RangeChoice(lowered, decision)
    is_declined = V.graph.cpp_wrapper and not all(kernel for _, kernel in choice.plan.ranges)
    if decision.tuner.needs_timing and not is_declined:
        return KernelChoices([choice])
    if not choice.tuning.used_preferred_kernels:
        graph_cache.skip_this_graph()
    if is_declined:
        return _declined_in_cpp(lowered, "a range of M is pinned to ATen, or has no kernel that works")
    return KernelChoices([choice] if choice.plan.kernels or not lowered.aten_takes_any_m else [], is_final=True)


def _declined_in_cpp(lowered: LoweredGemm, reason: str) -> KernelChoices:
    message = f"a C++ wrapper cannot run {lowered.problem} on our kernels, because {reason}"
    log.info(message)
    if lowered.spec.is_compressed:
        log.warn_once(f"{message}; its weight is made dense at every call", topic=(__name__, reason))
    elif backend_list.is_batch_invariant():
        log.warn_once(f"{message}; it is not batch-invariant", topic=(__name__, reason))
    return KernelChoices([], is_final=True)


def is_fallback(choice: ir.ChoiceCaller) -> bool:
    if isinstance(choice, BaseChoice):
        return choice.is_fallback
    return type(choice) is ExternKernelCaller and not backend_list.aten_competes()


def in_tie_order(choices: Iterable[ir.ChoiceCaller]) -> list[ir.ChoiceCaller]:
    """The order that breaks ties: our kernels as the cost model ranks them, then the others as Inductor lists them."""
    return sorted(choices, key=lambda choice: not isinstance(choice, PlanChoice))


def root_of(wrapper: PythonWrapperCodegen) -> PythonWrapperCodegen:
    """The wrapper that has the imports, since a subgraph's writes no header."""
    parent = getattr(wrapper, "parent_wrapper", None)
    return root_of(parent) if parent else wrapper


class _PlanCall(ir.ExternKernelOut):
    """A call to a dispatcher that the wrapper defines once. A torch op would cost more host time."""

    def __init__(self, choice: PlanChoice, stores: list[ir.TensorBox]) -> None:
        plan = choice.plan
        if (V.graph.name or "").startswith("benchmark_"):  # inside an unfused choice that is being timed
            binding = f"Dispatcher(cutlass_plugin.Plan.loads({plan.dumps()!r}))"
        else:
            log.info(f"{choice.lowered.problem} runs {choice.name}" + (f" ({plan})" if len(plan.ranges) > 1 else ""))
            binding = f"{dispatch.bind.__name__}({plan.dumps()!r})"
        self._definition = f"{choice.name} = cutlass_plugin.{binding}"
        self._choice = choice
        operands = [*choice.lowered.operands(choice.input_nodes), *stores]
        super().__init__(
            choice.layout, operands, python_kernel_name=choice.name, cpp_kernel_name=cpp_wrapper.callee(choice.name)
        )
        self.mutation_outputs += [ir.MutationOutput(ir.NoneLayout(device=x.get_device()), x, self) for x in stores]

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        root, choice = root_of(wrapper), self._choice
        if V.graph.cpp_wrapper:
            cpp_wrapper.define(root, choice.name, choice.plan, choice.lowered.problem, choice.lowered.device)
        else:
            root.add_import_once(f"import {dispatch.__name__} as cutlass_plugin")
            root.add_import_once(self._definition)
        if self.get_name() in V.graph.removed_buffers:  # only a store is read after all, but the kernel writes both
            V.graph.removed_buffers.remove(self.get_name())
            wrapper.codegen_allocation(self)
        super().codegen(wrapper)
