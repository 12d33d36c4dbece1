"""Any GEMM that we can run, as the graph has it."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

from torch.fx import Node

from cutlass_backend import ops
from cutlass_backend.inductor import gemms, site, traced
from cutlass_backend.inductor.compressed import product
from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.inductor.fusion.frame import Frame
from cutlass_backend.inductor.fusion.op import raced_mm
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.views import CAST, View, aten, is_view
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Problem

GEMMS = list(dict.fromkeys([*product.GEMMS, *gemms.GEMMS]))


@dataclass(frozen=True)
class Matmul:
    gemm: Node
    recipe: Recipe
    operands: list[View]  # in our order; `a` may have more dimensions
    result: Node  # the last node that it stands for
    frame: Frame  # of that node
    was_column_major: bool = False
    is_half: bool = False  # of a wider product

    @property
    def extents(self) -> list[Any]:
        """[batches,] M and N."""
        rows, n = self.operands[0].value.shape[:-1], self.operands[1].value.shape[-1]
        return [*rows, n] if self.recipe.head.batched else [prod(rows), n]

    @property
    def problem(self) -> Problem:
        """At the hints."""
        *batch, m, n, k = traced.hints([*self.extents, self.operands[0].value.shape[-1]])
        parts = self.recipe.parts or [1]
        return Problem(m, n // parts[0] * sum(parts), k, *batch)

    @property
    def activations(self) -> tuple[Node, str]:
        """Equal for equal values of `a`, even though each linear has its own views and casts of it."""
        node: Any = self.operands[0].source
        steps: list[Any] = [self.operands[0].steps]
        while is_view(node) or node.target in (CAST, aten.clone.default):
            steps.append((node.target, node.args[1:], node.kwargs))
            node = node.args[0]
        return node, repr(steps)

    def check(self) -> None:
        """Raises UnsupportedError unless a kernel serves it."""
        site.check_served(self.recipe.spec, self.problem, gpu_of(traced.value(self.result).device))


def is_compressed(gemm: Node) -> bool:
    return gemm.target in product.GEMMS and product.is_compressed(gemm)


def read(gemm: Any) -> Matmul:
    """Of a call to one of `GEMMS`, or to `raced_mm`. Raises UnsupportedError with the reason."""
    if gemm.target is raced_mm:
        operands, recipe, was_column_major = gemm.args
        result = min(gemm.users, key=lambda user: user.args[1])
        return Matmul(gemm, Recipe.loads(recipe), [*map(View, operands)], result, Frame(), was_column_major)
    if is_compressed(gemm):
        found = product.read_product(gemm)
        frame = Frame(None if found.shape is None else tuple(found.shape), (1, 0) if found.is_transposed else ())
        recipe, operands = Recipe(found.origin, found.spec()), [found.a, found.b, *found.inputs]
        return Matmul(gemm, recipe, operands, found.result, frame, found.was_column_major)
    spec, _, operands = gemms.read_gemm(gemm)
    return Matmul(
        gemm, Recipe(Origin.PACKED if gemm.target is ops.gemm else Origin.DENSE, spec), operands, gemm, Frame()
    )
