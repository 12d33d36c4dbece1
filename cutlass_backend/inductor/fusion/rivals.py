"""Rows of the race that leave the tail to Inductor."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.subgraph import SubgraphChoiceCaller, inline_subgraph_to_ir_nodes
from torch._inductor.lowering import make_pointwise, register_lowering
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V, ops

from cutlass_backend import log
from cutlass_backend.inductor import tokens
from cutlass_backend.inductor.choices import Row
from cutlass_backend.inductor.fusion import heads
from cutlass_backend.inductor.fusion.heads import Multiply
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.site import Site
from cutlass_backend.jit.cache import digest
from cutlass_backend.runtime.evaluation import TORCH_FUNCTIONS, evaluate
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Accumulator, DType, Epilogue, SpecialType, Store
from cutlass_backend.spec.epilogue import ROUNDINGS, rounded, substitute
from cutlass_backend.spec.tensors import parts_of

Tensor = torch.Tensor

# Inductor drops a cast to 16 bits inside a kernel. It keeps this op, whose operand and result are fp32.
torch.library.define("cutlass_backend::round_to", "(Tensor x, ScalarType dtype) -> Tensor")
_round_to = torch.ops.cutlass_backend.round_to.default
_FUNCTIONS = TORCH_FUNCTIONS | {name: partial(_round_to, dtype=torch_dtype(dtype)) for dtype, name in ROUNDINGS.items()}


def _lower_rounding(x: Any, dtype: torch.dtype) -> Any:
    def rounding(value: Any) -> Any:
        return ops.to_dtype(ops.to_dtype(value, dtype, use_compute_types=False), torch.float32)

    return make_pointwise(rounding)(x)


torch.library.register_fake(_round_to, lambda x, dtype: torch.empty_like(x))
register_lowering(_round_to, type_promotion_kind=None)(_lower_rounding)


class Rival(Row):
    """Each head, then the tail, as torch ops. It is compiled alone to be timed, and lowered in place if it wins."""

    def __init__(self, name: str, site: Site, recipe: Recipe, multiply: Multiply, is_spare: bool = False) -> None:
        super().__init__(name, site)
        self.is_spare = is_spare
        self._recipe, self._multiply = recipe, multiply

    def hash_key(self) -> str:
        return f"{self.name}-{self.is_spare}-{digest(self._recipe.dumps())}"

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "subgraph", "kernel_name": self.name}

    def to_callable(self) -> Callable[..., None]:
        @cache  # and late, so that a failure to compile only drops the row
        def subgraph() -> SubgraphChoiceCaller:
            graph = self.trace()
            return SubgraphChoiceCaller(self.name, self.input_nodes, self.layout, "", lambda *_: graph)

        def run(*inputs: Any, out: Tensor) -> None:
            # Its code assumes aligned inputs, and the values do not matter. It allocates what it stores.
            aligned: list[Any] = [x.as_strided(x.shape, x.stride(), 0) for x in inputs[: len(self.input_nodes)]]
            # In a backward graph it would overwrite inputs, taking them for donated buffers.
            was_backward, V.graph.is_backward = V.graph.is_backward, False
            try:
                subgraph().benchmark_collective(*aligned, out=out)
            finally:
                V.graph.is_backward = was_backward

        return run

    def output_node(self) -> Any:
        spec = self.site.spec
        log.info(f"{self.site.problem} is left to Inductor, as {self.name}")
        if self.is_spare and spec.sparse and not spec.semi_structured:
            log.warn_once("none of our kernels finished its race, so some 2:4 weights are decompressed at every call")
        module = self.trace()
        # Inductor writes a graph's outputs to memory, so these must not look like any.
        output: Any = module.graph.output_node()
        results, output.args = output.args[0], ((),)
        others = [x for x in tokens.parse(config.max_autotune_gemm_backends) if not x.startswith(tokens.TOKEN)]
        with config.patch({tokens.KEY: ",".join(others)}):  # our kernels have had their race
            inline_subgraph_to_ir_nodes(module, [ir.TensorBox(node) for node in self.input_nodes], self.name)
        return [V.graph.env[node] for node in results]

    def trace(self) -> torch.fx.GraphModule:
        with V.fake_mode:
            inputs = [ir.ir_node_to_tensor(node) for node in self.input_nodes]
            return fwd_only(torch.func.functionalize(partial(_unfused, self._recipe, self._multiply)), inputs)


def choices(site: Site, recipe: Recipe, compete: bool) -> list[Rival]:
    """The first is also the way out if all else fails. Unless they `compete`, it is only that."""
    if recipe.is_bias and heads.takes_bias(recipe):
        recipe = Recipe(recipe.origin, recipe.head.replace(epilogue=recipe.tail), parts=recipe.parts)
    ways = heads.ways(site, recipe.origin, recipe.head, compete)
    return [Rival(name, site, recipe, multiply, is_spare=not compete) for name, multiply in ways.items()]


def _unfused(recipe: Recipe, multiply: Multiply, a: Tensor, *after_a: Tensor) -> list[Tensor]:
    """What `raced_mm` returns."""
    results, count = [], len(recipe.head.epilogue.inputs)
    outputs = [(recipe.rounded_tail, recipe.dtype), *((store, store.dtype) for store in recipe.rounded_tail.stores)]
    for part in parts_of(recipe.spec, after_a, sum(recipe.parts)):
        products = [multiply(a, *x, *part.inputs[i * count : (i + 1) * count]) for i, x in enumerate(part.weights)]
        inputs = part.inputs[recipe.head_inputs :]
        results += [_evaluate(node, dtype, products, inputs) for node, dtype in outputs]
    # Inductor may overwrite either of two results that are equal, as `y` and `y * 1` are.
    return [x.clone() if any(x is y for y in results[:place]) else x for place, x in enumerate(results)]


def _evaluate(
    node: Epilogue, dtype: DType | SpecialType, products: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Tensor:
    node = substitute(node, lambda x: x.operand if isinstance(x, Store) else x)
    for index, product in enumerate(products):
        if product.dtype == torch_dtype(dtype) and node in (Accumulator(index), rounded(Accumulator(index), dtype)):
            return product
    return evaluate(node, [product.float() for product in products], inputs, _FUNCTIONS).to(torch_dtype(dtype))
