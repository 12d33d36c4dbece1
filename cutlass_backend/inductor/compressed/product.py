"""Recognises a product with a compressed weight, together with the scale and the bias that follow it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import site, specs, traced
from cutlass_backend.inductor.compressed import semi_structured
from cutlass_backend.inductor.compressed.quantised_weight import is_quantised, read_weight
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import CAST, RESHAPES, View, aten, same_sizes
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import TORCH_DTYPES, broadcast_of, dtype_of, weight_type_of
from cutlass_backend.spec import Epilogue, GemmSpec, Layout, Problem, WeightFormat, Zeros

INT8PACK_MM = aten._weight_int8pack_mm.default
SPARSE_GEMMS = semi_structured.OPS
GEMMS = [aten.mm.default, aten.addmm.default, aten.bmm.default, INT8PACK_MM, *SPARSE_GEMMS]


class Origin(Enum):
    """How the product was written, which decides what Inductor would have run."""

    DENSE = "dense"  # as one of torch's own GEMMs
    PACKED = "packed"  # by `quantize_` or `sparsify_`
    SCALED_BEFORE = "scaled_before"
    SCALED_AFTER = "scaled_after"  # or not at all
    INT8PACK = "int8pack"
    SEMI_STRUCTURED = "semi_structured"  # by torch's own sparse tensor


@dataclass(frozen=True)
class Product:
    origin: Origin
    result: Node  # the last node that it stands for
    a: View  # [..., K]
    b: View  # the codes, or the values that a sparse weight keeps
    scales: View | None = None
    group_size: int | None = None
    bias: View | None = None
    zeros: View | None = None
    kind_of_zeros: Zeros = Zeros.NONE
    metadata: View | None = None
    shape: Any = None  # the argument of the last reshape on the way to `result`
    alpha: Any = 1
    beta: Any = 1
    is_transposed: bool = False  # `result` is [N, M]

    @property
    def was_column_major(self) -> bool:
        """Whether the traced [M, N] product is. Only torch's sparse ops leave it so."""
        along_n = 0 if self.is_transposed else 1
        return self.origin is Origin.SEMI_STRUCTURED and traced.hints(value(self.result).stride())[along_n] != 1

    @property
    def inputs(self) -> list[View]:
        """The operands that follow `a` and `b`."""
        return [view for view in (self.scales, self.zeros, self.metadata, self.bias) if view]

    @property
    def problem(self) -> Problem:
        *rows, k, n = traced.hints([*self.a.value.shape, self.b.value.shape[1]])
        return Problem(prod(rows), n, k)

    def spec(self) -> GemmSpec:
        """Raises UnsupportedError with the reason. Activations and scales may have any layout: they can be copied."""
        a = self.a.value
        traced.check_activations(a)
        if any(view.value.device != a.device for view in self.inputs):
            raise UnsupportedError("the scales, the metadata or the bias are on another device")
        addend = None
        if self.bias:
            bias = self.bias.value
            broadcast = broadcast_of(traced.hints(bias.shape), traced.hints(bias.stride()))
            addend = Epilogue.input(0, broadcast, dtype_of(bias.dtype))
        spec = GemmSpec(
            dtype_of(a.dtype),
            weights=None if self.metadata else self._weight_format(),
            b_layout=traced.read_layout("b", self.b.value, Layout.COLUMN),
            epilogue=specs.addmm_epilogue(addend, alpha=self.alpha, beta=self.beta),
            sparse=self.metadata is not None,
            semi_structured=self.origin is Origin.SEMI_STRUCTURED,
        )
        site.check_served(spec, self.problem, gpu_of(a.device))
        if self.scales and self.group_size and not same_sizes(self.scales.value.shape[1:], self.b.value.shape[1:]):
            raise UnsupportedError("the channels share their grouped scales")
        return spec

    def _weight_format(self) -> WeightFormat:
        dtype = self.b.value.dtype
        if dtype == torch.uint8 and self.origin is not Origin.PACKED:  # only there does it mean two int4 codes
            raise UnsupportedError(f"there are no kernels for weights of {dtype}")
        scale_dtype = dtype_of(self.scales.value.dtype) if self.scales else None
        try:
            return WeightFormat(
                weight_type_of(dtype), scale_dtype=scale_dtype, group_size=self.group_size, zeros=self.kind_of_zeros
            )
        except SpecError as error:
            raise UnsupportedError(str(error)) from None


def is_compressed(gemm: Node) -> bool:
    weight: Any = gemm.args[-1]
    return gemm.target in (INT8PACK_MM, *SPARSE_GEMMS) or is_quantised(weight)


def read_product(gemm: Node) -> Product:
    """Of a node for which `is_compressed` holds. Raises UnsupportedError with the reason."""
    if gemm.target in semi_structured.OPS:
        return _read_semi_structured(gemm)
    if config.emulate_precision_casts:
        raise UnsupportedError("emulate_precision_casts asks for eager's roundings, and our kernels round only once")
    return _with_epilogue(_read_int8pack(gemm) if gemm.target is INT8PACK_MM else _read_cast(gemm))


def _read_semi_structured(gemm: Any) -> Product:
    *bias, values, meta, dense = gemm.args
    semi_structured.check(value(values), value(meta), dense)
    a, result, is_transposed = semi_structured.as_linear(gemm)
    alpha, beta = gemm.kwargs.get("alpha", 1), gemm.kwargs.get("beta", 1)
    b = View(values).then(aten.permute.default, [1, 0])
    product = Product(Origin.SEMI_STRUCTURED, result, a, b, metadata=View(meta), is_transposed=is_transposed)
    return replace(product, bias=View(bias[0]) if bias and beta != 0 else None, alpha=alpha, beta=beta)


def _read_int8pack(gemm: Any) -> Product:
    a, codes, scales = gemm.args
    return Product(Origin.INT8PACK, gemm, View(a), View(codes).then(aten.permute.default, [1, 0]), View(scales))


def _read_cast(gemm: Any) -> Product:
    *bias, a, b = gemm.args
    if any(factor != 1 for factor in gemm.kwargs.values()):
        raise UnsupportedError("with a quantised weight, alpha and beta must be 1")
    weight = read_weight(b)
    origin = Origin.SCALED_BEFORE if weight.scales else Origin.SCALED_AFTER
    return Product(origin, gemm, View(a), *weight, bias=View.without_casts(bias[0]) if bias else None)


def _with_epilogue(product: Product) -> Product:
    """Takes in as many of the following nodes as leaves a result in the activations' dtype."""
    longest = product
    while len(product.result.users) == 1 and (longer := _with_next(product, *product.result.users)):
        product = longer
        if value(product.result).dtype == product.a.value.dtype:
            longest = product
    return longest


def _with_next(product: Product, node: Node) -> Product | None:
    before, longer = value(product.result), replace(product, result=node)
    if node.target in RESHAPES and same_sizes(value(node).shape[-1:], before.shape[-1:]):
        return replace(longer, shape=node.args[1])
    if node.target is CAST and value(node).dtype in (product.a.value.dtype, torch.float32):
        return longer
    if node.target not in (aten.mul.Tensor, aten.add.Tensor) or node.kwargs or product.bias:
        return None
    vector = _per_channel_operand(node, product.result)
    if vector and node.target is aten.add.Tensor:
        return replace(longer, bias=vector)
    return replace(longer, scales=vector) if vector and not product.scales else None


def _per_channel_operand(node: Node, result: Node) -> View | None:
    """One that is computed in the graph is left alone, since Inductor can fuse its computation with its use."""
    others = [x for x in node.all_input_nodes if x is not result and torch.is_tensor(value(x))]
    if len(others) != 1 or not same_sizes(value(node).shape, value(result).shape):
        return None
    view = View.without_casts(others[0])
    x = view.value
    is_readable = view.is_stored and x.dtype in TORCH_DTYPES.values() and x.device == value(result).device
    is_vector = same_sizes([prod(x.shape[:-1])], [1])
    return view.arranged([*range(x.dim())], [-1]) if is_readable and is_vector else None
