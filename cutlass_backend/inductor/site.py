"""One GEMM in Inductor's IR, and what must hold for us to run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, TypeVar

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.virtualized import V

from cutlass_backend.autotune import tuner
from cutlass_backend.errors import ToolchainError, UnsupportedError
from cutlass_backend.inductor import graph_cache
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.operands import Strided, Strides, unless_usual
from cutlass_backend.spec import GemmSpec, Gpu, Problem, WeightType

T = TypeVar("T")


@dataclass(frozen=True)
class Site:
    """A GEMM that we can run. Every choice in its race takes these inputs, and fills this layout."""

    inputs: list[Any]
    layout: ir.Layout
    spec: GemmSpec
    problem: Problem  # at Inductor's hints
    max_m: float | None  # None unless M is symbolic
    order: Sequence[int] | None = None  # where our operands are among the inputs, if those are in another order
    equal_to_m: Sequence[str] = ()  # fields of a batched problem, as N is in attention's scores

    @staticmethod
    def of(inputs: list[Any], layout: ir.Layout, spec: GemmSpec, order: Sequence[int] | None = None) -> Site:
        """Takes its sizes from `a` and the layout."""
        *batch, m, n = map(V.graph.sizevars.simplify, layout.size)
        k = V.graph.sizevars.simplify(inputs[order[0] if order else 0].get_size()[-1])
        equal_to_m = [name for name, size in [("n", n), ("k", k)] if size == m and spec.batched]
        return Site(inputs, layout, spec, Problem(*hints([m, n, k, *batch])), upper_bound(m), order, equal_to_m)

    @property
    def device(self) -> torch.device:
        return self.layout.device

    @property
    def problems(self) -> list[Problem]:
        """For a symbolic M: where each of its ranges is tuned."""
        problems = []
        for m in tuner.bounds(self.spec, 1, self.max_m or inf):
            problems.append(last := self.problem._replace(m=m, **dict.fromkeys(self.equal_to_m, m)))
            width = m if self.equal_to_m else last.n
            if m >= tuner.bounds(self.spec, width, batches=last.batches)[-1]:
                break
        return problems

    @property
    def strides(self) -> Strides:
        return unless_usual(self.spec, self.problem, [hints(x.get_stride()) for x in self.operands(self.inputs)[:2]])

    @property
    def rests_on_hints(self) -> bool:
        """Whether a size other than M is symbolic."""
        *batch, _, n = self.layout.size
        sizes = [*batch, n, self.operands(self.inputs)[0].get_size()[-1]]
        return any(upper_bound(size) is not None for size in sizes)

    @property
    def aten_takes_any_m(self) -> bool:
        """`_int_mm` refuses 16 rows or fewer. Our dispatcher does not, even in the ranges that it leaves to ATen."""
        return self.spec.operands is not WeightType.INT8

    def operands(self, inputs: Sequence[T]) -> list[T]:
        """In our order."""
        return [inputs[index] for index in self.order] if self.order else list(inputs)


def is_deterministic() -> bool:
    """Torch's switch also sets Inductor's, but a compile's own options may reset that."""
    return bool(config.deterministic) or torch.are_deterministic_algorithms_enabled()


def check_served(spec: GemmSpec, problem: Problem, gpu: Gpu) -> None:
    """Raises UnsupportedError. A graph that does without us for want of a compiler is not cached."""
    try:
        registry.check(spec, problem, gpu)
        if is_deterministic():
            registry.ranked_without_cache(spec, problem, gpu)
    except UnsupportedError as reason:
        if isinstance(reason.__cause__, ToolchainError):
            graph_cache.skip_this_graph()
        raise


def hints(expressions: Sequence[Any]) -> list[int]:
    return [int(hint) for hint in V.graph.sizevars.optimization_hints(expressions)]


def strided(node: ir.IRNode) -> Strided:
    """Symbolic strides are judged by their hints here, and by their values at each launch."""
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        node.freeze_layout()  # a kernel is built for one order of strides
    # No guard holds an unaligned input to the offset that it first had, so it may start on any element.
    (offset,) = [1] if node.get_name() in V.graph.unaligned_buffers else hints([node.get_layout().offset])
    return Strided(hints(node.get_size()), hints(node.get_stride()), offset)


def upper_bound(m: Any) -> float | None:
    m = V.graph.sizevars.simplify(sympy.sympify(m))
    if m.is_number:
        return None
    upper = V.graph.sizevars.shape_env.bound_sympy(m).upper
    return int(upper) if isinstance(upper, sympy.Integer) else inf
