"""The ways in which Inductor would have computed a GEMM op without us."""

from collections.abc import Callable
from functools import partial

import torch

from cutlass_backend import ops
from cutlass_backend.inductor.compressed import rivals
from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime.fallback import as_addmm
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Accumulator, GemmSpec, WeightType

Tensor = torch.Tensor
Multiply = Callable[..., Tensor]  # of a head's operands


def ways(site: Site, origin: Origin, head: GemmSpec, compete: bool) -> dict[str, Multiply]:
    """By their names in the race. Unless they `compete`, there is only one."""
    if origin is Origin.DENSE:
        return {"aten_unfused": partial(_8bit if head.operands else _dense, head)}
    if head.operands:
        return {"scaled_mm": partial(_packed, head)}
    return rivals.ways(site, origin, head, compete)


def takes_bias(recipe: Recipe) -> bool:
    """Whether its head and a tail that adds a row make an addmm."""
    head = recipe.head
    is_mm = recipe.origin is Origin.DENSE and head.epilogue == Accumulator() and not (head.batched or head.operands)
    return is_mm and recipe.tail.inputs[0].dtype is head.dtype is head.out_dtype


def _dense(spec: GemmSpec, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if spec.epilogue == Accumulator():
        mm = torch.bmm if spec.batched else torch.mm
        return mm(a, b) if spec.out_dtype is spec.dtype else mm(a, b, out_dtype=torch_dtype(spec.out_dtype))
    addmm = as_addmm(spec.epilogue)
    assert addmm, "a dense head is an mm or an addmm"
    return addmm(a, b, bias)


def _8bit(spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    if spec.operands is WeightType.INT8:
        return torch._int_mm(a, b)
    bias = inputs[2] if len(inputs) > 2 else None
    return torch._scaled_mm(a, b, inputs[0], inputs[1], bias, None, torch_dtype(spec.dtype), spec.fast_accumulation)


def _packed(spec: GemmSpec, *operands: Tensor) -> Tensor:
    result: Tensor = ops.gemm(list(operands), ops.dumps(spec))
    return result
