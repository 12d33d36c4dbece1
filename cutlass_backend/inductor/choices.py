"""Our rows in the AUTOTUNE table, and the code that a winner leaves in the wrapper."""

from collections.abc import Callable
from math import isfinite
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.kernel.mm import aten_mm
from torch._inductor.lowering import empty_strided
from torch._inductor.select_algorithm import ExternKernelCaller
from torch._inductor.virtualized import V

from cutlass_backend import cache, families, log
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime import dispatch
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Kernel, Plan
from cutlass_backend.spec.kernel import name_of
from cutlass_backend.tuning import ranges


class Row(ExternKernelCaller):
    """Inductor treats only this base class as a library call, with no fusion and no template."""

    is_spare = False  # a spare is not timed, and runs only if all else fails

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

    def to_callable(self) -> Callable[..., None]:
        """A function of `(*inputs, out)` that does the whole job once, on the current stream."""
        raise NotImplementedError

    def benchmark(self, *inputs: Any, out: torch.Tensor) -> float:
        return ir.ChoiceCaller.benchmark(self, *inputs, out=out)


class Choice(Row):
    """A row that runs our kernels."""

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

    def __init__(self, site: Site, tuning: ranges.RangeTuning) -> None:
        identity = cache.digest(tuning.problems, tuning.with_aten, [kernel.name for kernel in tuning.pool])
        super().__init__(name_of(site.spec, tuning.pool[0].arch, f"by_m_{identity[:8]}"), site)
        self.tuning = tuning

    @property
    def plan(self) -> Plan:
        return self.tuning.plan

    def finished(self, time: float) -> bool:
        return self.tuning.is_whole


def entrants(site: Site, with_aten: bool) -> list[Choice]:
    """Starts their builds. `with_aten` lets ATen win ranges of a symbolic M."""
    if site.max_m is not None and not config.deterministic:
        return [RangeChoice(site, ranges.RangeTuning(site.spec, site.problems, site.device, with_aten))]
    kernels = families.candidates(site.spec, site.problem, gpu_of(site.device))
    if config.deterministic:
        return [KernelChoice(site, kernels[0])]
    families.start_builds(kernels)  # they overlap the rest of lowering, and Triton's compiles
    return [KernelChoice(site, kernel) for kernel in kernels]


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
