"""Puts a GEMM's operands in memory, in the form in which our kernels read them."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import as_strided, expand, to_dtype_bitcast, view
from torch._inductor.virtualized import V

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.site import Site, strided
from cutlass_backend.runtime.operands import ALIGNMENT_BYTES, layout_of, torch_dtype
from cutlass_backend.spec import GemmSpec, Input, Layout
from cutlass_backend.spec.formats import SEMI_STRUCTURED_DEPTH
from cutlass_backend.spec.tensors import parts_of


def site_of(recipe: Recipe, a: Any, *after_a: Any) -> Site:
    spec = recipe.spec
    *rows, k = a.get_size()
    rows = rows if spec.batched else [sympy.prod(rows)]
    nodes, width = [_readable(view(a, [*rows, k]), spec.a_layout, spec.alignment)], 0
    for part in parts_of(spec, after_a, sum(spec.parts)):
        n = part.weights[0][0].get_size()[-1]
        nodes += [node for weight in part.weights for node in _weight(spec, k, *weight)]
        own, others = part.inputs[: recipe.head_inputs], part.inputs[recipe.head_inputs :]
        shaped = [_shaped(x, node, [*rows, n]) for x, node in zip(others, recipe.tail.inputs, strict=True)]
        nodes += map(in_memory, [*own, *shaped])
        width += n
    return Site.of(nodes, ir.FixedLayout(a.get_device(), torch_dtype(spec.out_dtype), [*rows, width]), spec)


def in_memory(x: Any) -> Any:
    node = ir.ExternKernel.realize_input(x)
    if isinstance(node, ir.TensorBox):  # a number, which has just become a constant buffer
        node = node.data
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        node.freeze_layout()
    return node


def _weight(spec: GemmSpec, k: Any, b: Any, *sides: Any) -> list[Any]:
    n = b.get_size()[-1]
    if spec.semi_structured:
        sides = (_as_metadata(sides[0], n, k),)
    if spec.sparse or (spec.weights and spec.weights.group_size):
        placed = [_readable(side, Layout.ROW) for side in sides]
    else:
        placed = [in_memory(expand(ir.TensorBox(in_memory(side)), [1, n])) for side in sides]
    return [_readable(b, spec.b_layout, spec.alignment), *placed]


def _shaped(x: Any, node: Input, extents: Sequence[Any]) -> Any:
    """An input of the tail has the shape in which the graph used it."""
    if not x.get_size():
        return x
    *batch, m, n = extents
    size = [extent if varies else 1 for extent, varies in zip((m, n), node.broadcast.varies, strict=True)]
    is_shared = V.graph.sizevars.statically_known_equals(sympy.prod(x.get_size()), sympy.prod(size))
    return view(x, size if is_shared else [*batch, *size])


def _as_metadata(meta: Any, n: Any, k: Any) -> Any:
    """The memory of torch's int16 [N, K / 16], as the bytes that `semi_structured_shape` describes."""
    contiguous = ir.TensorBox(in_memory(ir.ExternKernel.require_contiguous(meta)))
    size, stride = [ir.FloorDiv(k, SEMI_STRUCTURED_DEPTH), 2 * n], [2 * n, 1]
    return to_dtype_bitcast(as_strided(contiguous, size, stride, contiguous.get_layout().offset), torch.uint8)


def _readable(x: Any, layout: Layout, alignment: int = ALIGNMENT_BYTES) -> Any:
    """The matrices, or a copy, with lines that are contiguous and start on a multiple of `alignment` bytes."""
    inner, outer = (-1, -2) if layout is Layout.ROW else (-2, -1)
    size, unit = x.get_size(), max(1, alignment // x.get_dtype().itemsize)
    pitch = ir.FloorDiv(size[inner] + unit - 1, unit) * unit
    node = in_memory(x)
    if not _is_readable(node, layout, inner, unit):
        strides = [pitch * size[outer]] * (len(size) - 2) + ([pitch, 1] if layout is Layout.ROW else [1, pitch])
        node = ir.ExternKernel.require_exact_strides(ir.ExternKernel.copy_input(node), strides)
    return in_memory(node)


def _is_readable(node: Any, layout: Layout, inner: int, unit: int) -> bool:
    size, stride, offset = strided(node)
    try:
        if layout_of("it", size[-2:], stride[-2:], offset, layout, ALIGNMENT_BYTES // unit) is not layout:
            return False
    except UnsupportedError:
        return False
    if not sympy.sympify(node.get_size()[inner]).is_number:  # the weight's stride is symbolic too, and cannot be helped
        return True
    outer = [dim for dim in range(-len(size), 0) if dim != inner and node.get_size()[dim] != 1]
    steps = [node.get_layout().offset, *(node.get_stride()[dim] for dim in outer)]
    return all(V.graph.sizevars.statically_known_multiple_of(sympy.sympify(step), unit) for step in steps)
