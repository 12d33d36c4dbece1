"""Lowers `fused_gemm`: puts its operands in memory as our kernels read them, and autotunes among its choices."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.lowering import (
    add_needs_realized_inputs,
    as_strided,
    expand,
    register_lowering,
    slice_,
    to_dtype_bitcast,
    view,
)
from torch._inductor.select_algorithm import autotune_select_algorithm
from torch._inductor.virtualized import V

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import backend_list, compat, unfused
from cutlass_backend.inductor.choices import LoweredGemm, in_memory, kernel_choices, root_of, strided
from cutlass_backend.inductor.fused_op import FusedSpec, Pattern, compressed_op_name, fused_gemm
from cutlass_backend.inductor.gemm_report import note_choices
from cutlass_backend.runtime import fallback
from cutlass_backend.runtime.operands import ALIGNMENT_BYTES, layout_of, torch_dtype
from cutlass_backend.spec import GemmSpec, Input, Layout
from cutlass_backend.spec.formats import SEMI_STRUCTURED_DEPTH
from cutlass_backend.spec.tensors import parts_of, prologue_operands_in
from cutlass_backend.weights import routing


def install() -> None:
    register_lowering(fused_gemm, type_promotion_kind=None)(_lower)
    add_needs_realized_inputs(fused_gemm)
    for op in (torch.ops.cutlass_backend.route.default, torch.ops.cutlass_backend.route_top_k.default):
        register_lowering(op, type_promotion_kind=None)(partial(_lower_routing, op))


class _RoutingCall(ir.FallbackKernel):
    """A saved graph may be loaded where nothing else defines the op."""

    def codegen(self, wrapper: Any) -> None:
        root_of(wrapper).add_import_once(f"import {routing.__name__}")
        super().codegen(wrapper)


def _lower_routing(op: Any, *args: Any) -> list[Any]:
    results: Any = _RoutingCall.create(op, *args)
    return list(map(ir.TensorBox.create, results))


def _lower(operands: list[Any], text: str, _was_column_major: bool) -> list[Any]:
    fused = FusedSpec.loads(text)
    lowered = _place_operands(fused, *operands)
    results = _autotune(lowered, fused)
    sums = [results.pop()] if fused.prologue and fused.prologue.adds_residual else []
    if fused.parts and len(results) == 1:
        edges = accumulate(lowered.spec.widths(lowered.problem.n), initial=0)
        results = [slice_(results[0], 1, start, end) for start, end in pairwise(edges)]
    if lowered.spec.has_offsets:
        return results
    return [view(x, [*operands[0].get_size()[:-1], x.get_size()[-1]]) for x in results + sums]


def _autotune(lowered: LoweredGemm, fused: FusedSpec) -> list[Any]:
    pattern = fused.pattern
    # A packed weight is made dense only as a fallback.
    with_aten = pattern is not Pattern.PACKED and backend_list.aten_competes()
    if pattern is Pattern.SEMI_STRUCTURED:
        with_aten &= fallback.has_sparse_kernel(lowered.device)
    choices: list[Any]
    choices, is_final = kernel_choices(lowered, with_aten)
    if is_final and choices:
        note_choices(choices)
        selected = choices[0].output_node()
    elif is_final:
        with config.patch({backend_list.CONFIG_KEY: "ATEN"}):
            selected = unfused.aten_choices(lowered, fused, compete=True)[0].output_node()
    else:
        if lowered.max_m is None and not backend_list.is_batch_invariant():
            choices = [*_triton_choices(lowered, pattern), *choices, *unfused.plugin_choices(lowered, fused)]
        choices = [*unfused.aten_choices(lowered, fused, with_aten), *choices]
        is_plain = pattern is Pattern.DENSE and not fused.gemm.row_operands
        title = "fused_mm" if is_plain else compressed_op_name(fused.gemm)
        # Inductor could defer the choice until it can weigh fusions, but by then a winner must be a single call.
        selected = autotune_select_algorithm(
            title, choices, lowered.inputs, lowered.layout, return_multi_template=False
        )
        selected = selected[0] if isinstance(selected, tuple) else selected  # torch 2.14 returns the choice too
    return selected if isinstance(selected, list) else [selected]


def _triton_choices(lowered: LoweredGemm, pattern: Pattern) -> list[Any]:
    if not compat.apply(compat.TRITON_CHOICES):
        return []
    from cutlass_backend.inductor import triton_choices

    return triton_choices.choices(lowered, pattern)


def _place_operands(fused: FusedSpec, a: Any, *after_a: Any) -> LoweredGemm:
    spec = fused.spec
    *rows, k = a.get_size()
    rows = rows if spec.batched else [sympy.prod(rows)]
    nodes, width = [_readable(view(a, [*rows, k]), spec.a_layout, spec.alignment)], 0
    for part in parts_of(spec, after_a, sum(spec.parts)):
        n = part.weights[0][0].get_size()[-1]
        nodes += [node for weight in part.weights for node in _weight(spec, k, *weight)]
        if part.a_scales is not None:
            nodes.append(_block_scales_of_a(part.a_scales, fused.pattern))
        if part.offsets is not None:
            nodes += [_vector(x) for x in (part.offsets, part.indices) if x is not None]
        own, others = part.inputs[: fused.gemm_inputs], part.inputs[fused.gemm_inputs :]
        shaped = [_shaped(x, node, [*rows, n]) for x, node in zip(others, fused.epilogue.inputs, strict=True)]
        nodes += map(in_memory, [*own, *shaped])
        width += n
    nodes += [_readable(view(x, [-1, k]), Layout.ROW) for x in prologue_operands_in(spec, after_a)]
    if spec.gathered or spec.grouped_k:
        length = sympy.prod(nodes[spec.weight_operands + spec.row_operands].get_size())  # of the indices or offsets
        rows = [length] if spec.gathered else [length, *rows]
    return LoweredGemm.of(nodes, ir.FixedLayout(a.get_device(), torch_dtype(spec.out_dtype), [*rows, width]), spec)


def _weight(spec: GemmSpec, k: Any, b: Any, *extras: Any) -> list[Any]:
    n = b.get_size()[-1]
    if spec.semi_structured:
        extras = (_as_metadata(extras[0], n, k),)
    if spec.sparse or (spec.weights and spec.weights.group_size):
        placed = [_readable(extra, Layout.ROW) for extra in extras]
    elif spec.row_operands:
        placed = [in_memory(extra) for extra in extras]
    else:
        placed = [in_memory(expand(ir.TensorBox(in_memory(extra)), [1, n])) for extra in extras]
    return [_readable(b, spec.b_layout, spec.alignment), *placed]


def _block_scales_of_a(scales: Any, pattern: Pattern) -> Any:
    """Our kernels take any strides, but ATen's need a column-major matrix."""
    return in_memory(ir.ExternKernel.require_stride_order(scales, [0, 1]) if pattern is Pattern.DENSE else scales)


def _vector(x: Any) -> Any:
    return in_memory(ir.ExternKernel.require_contiguous(x))


def _shaped(x: Any, node: Input, extents: Sequence[Any]) -> Any:
    """Reshapes an epilogue input from the shape in which the graph used it to a row, a column or a matrix."""
    if not x.get_size():
        return x
    *batch, m, n = extents
    if node.broadcast.is_partial:
        return view(x, [ir.FloorDiv(sympy.prod(x.get_size()), n), n])
    size = [extent if varies else 1 for extent, varies in zip((m, n), node.broadcast.varies, strict=True)]
    is_shared = V.graph.sizevars.statically_known_equals(sympy.prod(x.get_size()), sympy.prod(size))
    return view(x, size if is_shared else [*batch, *size])


def _as_metadata(meta: Any, n: Any, k: Any) -> Any:
    """The memory of torch's int16 [N, K / 16], as the bytes that `semi_structured_shape` describes."""
    contiguous = ir.TensorBox(in_memory(ir.ExternKernel.require_contiguous(meta)))
    size, stride = [ir.FloorDiv(k, SEMI_STRUCTURED_DEPTH), 2 * n], [2 * n, 1]
    return to_dtype_bitcast(as_strided(contiguous, size, stride, contiguous.get_layout().offset), torch.uint8)


def _readable(x: Any, layout: Layout, alignment: int = ALIGNMENT_BYTES) -> Any:
    """`x`, or a copy, whose rows or columns are contiguous and start on a multiple of `alignment` bytes."""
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
