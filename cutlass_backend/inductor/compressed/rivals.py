"""The ways in which Inductor would have computed a product with a compressed weight without us."""

from collections.abc import Callable
from functools import partial

import torch
from torch._inductor import config

from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime import fallback
from cutlass_backend.runtime.compressed import dequantize, to_dense
from cutlass_backend.spec import GemmSpec, WeightType

Tensor = torch.Tensor
_INT8PACK_MAX_M = 64  # it uses no tensor cores, so beyond this it would only slow the race down


def ways(site: Site, origin: Origin, spec: GemmSpec, compete: bool) -> dict[str, Callable[..., Tensor]]:
    """Functions of the operands of `spec`, which is the product without its tail."""
    if spec.semi_structured:
        return {"sparse_semi_structured_mm": partial(fallback.sparse_mm, spec)}
    if spec.sparse:
        return {"decompress_mm": _decompress_mm}
    if origin is Origin.INT8PACK:
        return {"weight_int8pack_mm": _int8pack_mm}
    is_after = origin is Origin.SCALED_AFTER
    prefix, scaled = ("cast", _scaled_after) if is_after else ("dequantize", _scaled_before)
    functions: dict[str, Callable[..., Tensor]] = {f"{prefix}_mm": partial(scaled, _mm, spec)}
    if compete and origin is not Origin.PACKED and site.max_m is None:
        if site.problem.m == 1 and config.coordinate_descent_tuning:
            functions[f"{prefix}_reduction"] = partial(scaled, _reduction, spec)
        if is_after and _fits_int8pack(site):
            functions["weight_int8pack_mm"] = _int8pack_mm
    return functions


def _fits_int8pack(site: Site) -> bool:
    """Inductor has a pattern that turns `F.linear(x, w.to(x.dtype)) * scales` into that op."""
    weights = site.spec.weights
    is_scaled_int8 = weights is not None and weights.dtype is WeightType.INT8 and weights.scale_dtype is not None
    return is_scaled_int8 and site.spec.b_is_k_major and site.problem.m <= _INT8PACK_MAX_M


def _scaled_before(multiply: Callable[..., Tensor], spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    assert spec.weights
    sides, bias = inputs[: spec.b.extra_tensors], inputs[spec.b.extra_tensors :]
    exact = dequantize(spec.weights, a.shape[1], b, *sides, dtype=torch.float32)
    return multiply(a, _cast(spec, exact, a.dtype), *bias)


def _scaled_after(multiply: Callable[..., Tensor], spec: GemmSpec, a: Tensor, b: Tensor, *inputs: Tensor) -> Tensor:
    if not spec.b.extra_tensors:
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
