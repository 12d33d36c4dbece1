"""The ways in which Inductor would have computed a product without us, as rows in its race."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.subgraph import SubgraphChoiceCaller, inline_subgraph_to_ir_nodes
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.inductor.choices import Row
from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime import aten
from cutlass_backend.runtime.quantized import dequantize
from cutlass_backend.runtime.sparse import to_dense
from cutlass_backend.spec import GemmSpec, WeightType

Tensor = torch.Tensor
_INT8PACK_MAX_M = 64  # it uses no tensor cores, so beyond this it would only slow the race down


class Rival(Row):
    """A torch function of the race's inputs. It is compiled alone to be timed, and lowered in place if it wins."""

    def __init__(self, name: str, site: Site, function: Callable[..., Tensor], is_spare: bool) -> None:
        super().__init__(name, site)
        self.is_spare = is_spare
        self._function = function

    def hash_key(self) -> str:
        return f"{self.name}-{self.is_spare}"

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "subgraph", "kernel_name": self.name}

    def to_callable(self) -> Callable[..., None]:
        @cache  # and late, so that a failure to compile only drops the row
        def subgraph() -> SubgraphChoiceCaller:
            return SubgraphChoiceCaller(self.name, self.input_nodes, self.layout, "", lambda *_: self._trace())

        def run(*inputs: Any, out: Tensor) -> None:
            # Its code assumes aligned inputs, and the values do not matter.
            aligned: list[Any] = [x.as_strided(x.shape, x.stride(), 0) for x in inputs]
            subgraph().benchmark_collective(*aligned, out=out)

        return run

    def output_node(self) -> Any:
        weights = f"{self.site.spec.weights or '2:4'} weights"
        log.info(f"{self.site.problem} with {weights} is left to Inductor, as {self.name}")
        if self.is_spare and self.site.spec.sparse and not self.site.spec.semi_structured:
            log.warn_once(f"none of our kernels finished its race, so some {weights} are decompressed at every call")
        return inline_subgraph_to_ir_nodes(self._trace(), [ir.TensorBox(node) for node in self.input_nodes], self.name)

    def _trace(self) -> torch.fx.GraphModule:
        with V.fake_mode:
            inputs = [ir.ir_node_to_tensor(node) for node in self.input_nodes]
            return fwd_only(torch.func.functionalize(self._function), inputs)


def choices(site: Site, origin: Origin, compete: bool) -> list[Rival]:
    """The first is also the way out if all else fails. Unless they `compete`, it is only that."""
    if site.spec.semi_structured:
        return [Rival("sparse_semi_structured_mm", site, partial(aten.sparse_mm, site.spec), is_spare=not compete)]
    if site.spec.sparse:
        return [Rival("decompress_mm", site, _decompress_mm, is_spare=not compete)]
    is_after = origin is Origin.SCALED_AFTER
    prefix, scaled = ("cast", _scaled_after) if is_after else ("dequantize", _scaled_before)
    functions: dict[str, Callable[..., Tensor]] = {f"{prefix}_mm": partial(scaled, _mm, site.spec)}
    if origin is Origin.INT8PACK:
        functions = {"weight_int8pack_mm": _int8pack_mm}
    elif compete and origin is not Origin.PACKED and site.max_m is None:
        if site.problem.m == 1 and config.coordinate_descent_tuning:
            functions[f"{prefix}_reduction"] = partial(scaled, _reduction, site.spec)
        if is_after and _fits_int8pack(site):
            functions["weight_int8pack_mm"] = _int8pack_mm
    return [Rival(name, site, function, is_spare=not compete) for name, function in functions.items()]


def _fits_int8pack(site: Site) -> bool:
    """Inductor has a pattern that turns `F.linear(x, w.to(x.dtype)) * scales` into that op."""
    weights = site.spec.weights
    is_scaled_int8 = weights is not None and weights.dtype is WeightType.INT8 and weights.scale_dtype is not None
    return is_scaled_int8 and site.spec.b_is_k_major and site.problem.m <= _INT8PACK_MAX_M


def _scaled_before(multiply: Callable[..., Tensor], spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    assert spec.weights
    sides, bias = inputs[: spec.side_operands], inputs[spec.side_operands :]
    exact = dequantize(spec.weights, a.shape[1], b, *sides, dtype=torch.float32)
    return multiply(a, _cast(spec, exact, a.dtype), *bias)


def _scaled_after(multiply: Callable[..., Tensor], spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    if not spec.side_operands:
        return multiply(a, _cast(spec, b, a.dtype), *inputs)
    scales, *bias = inputs
    return _finish(multiply(a, _cast(spec, b, a.dtype)) * scales, a.dtype, *bias)


def _cast(spec: GemmSpec, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Inductor writes the result in row-major order, which must be that of the codes, or the cast would transpose."""
    return weight.t().to(dtype).t() if spec.b_is_k_major else weight.to(dtype)


def _decompress_mm(a: Tensor, b: Tensor, metadata: Tensor, *bias: Tensor) -> Tensor:
    return _mm(a, to_dense(a.shape[1], b, metadata), *bias)


def _int8pack_mm(a: Tensor, b: Tensor, scales: Tensor, *bias: Tensor) -> Tensor:
    return _finish(torch._weight_int8pack_mm(a, b.t(), scales[0].contiguous()), a.dtype, *bias)


def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.addmm(bias, a, b) if bias is not None and bias.dtype == a.dtype else _finish(a @ b, a.dtype, bias)


def _reduction(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Inductor's form of a single row. It fuses with the cast, and coordinate descent tunes it."""
    return _finish((a.float().unsqueeze(2) * b.float().unsqueeze(0)).sum(1), a.dtype, bias)


def _finish(product: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    return (product if bias is None else product + bias).to(dtype)
