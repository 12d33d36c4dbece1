"""The op that stands for a recognised product, and the race that it is lowered to."""

import json
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.lowering import as_strided, expand, register_lowering, to_dtype_bitcast, view
from torch._inductor.select_algorithm import autotune_select_algorithm
from torch._inductor.virtualized import V

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import tokens
from cutlass_backend.inductor.choices import entrants
from cutlass_backend.inductor.compressed import cast_template, rivals
from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.inductor.site import Site, hints, strided, upper_bound
from cutlass_backend.runtime import aten
from cutlass_backend.runtime.operands import ALIGNMENT_BYTES, layout_of
from cutlass_backend.spec import GemmSpec, Layout, Problem
from cutlass_backend.spec.sparsity import SEMI_STRUCTURED_DEPTH

# An op of its own leaves the weights' ops alone in compiles that did not select us. It exists only to be lowered.
torch.library.define(
    "cutlass_backend::raced_mm",
    "(Tensor a, Tensor b, Tensor[] inputs, str spec, str origin, bool was_column_major) -> Tensor",
)
raced_mm = torch.ops.cutlass_backend.raced_mm.default


def _fake(a: torch.Tensor, b: torch.Tensor, _inputs: Any, _spec: str, _origin: str, was_column_major: bool) -> Any:
    """It keeps the strides that the graph was traced with. Inductor restores them wherever they can be seen."""
    if was_column_major:
        return a.new_empty((b.shape[1], a.shape[0])).t()
    return a.new_empty((*a.shape[:-1], b.shape[1]))


def _lower(a: Any, b: Any, inputs: list[Any], spec: str, origin: str, _was_column_major: bool) -> Any:
    *rows, k = a.get_size()
    site = _site(GemmSpec.from_json(json.loads(spec)), view(a, [sympy.prod(rows), k]), b, inputs)
    return view(_race(site, Origin(origin)), [*rows, b.get_size()[1]])


torch.library.register_fake(raced_mm, _fake)
register_lowering(raced_mm, type_promotion_kind=None)(_lower)


def _race(site: Site, origin: Origin) -> Any:
    with_aten = origin is not Origin.PACKED and tokens.aten_competes()  # a packed weight is never made dense by choice
    if origin is Origin.SEMI_STRUCTURED:
        with_aten &= aten.has_sparse_kernel(site.device)
    ours = entrants(site, with_aten)
    if config.deterministic:
        return ours[0].output_node()
    is_cast = origin is not Origin.PACKED and not site.spec.sparse
    templates = cast_template.choices(site) if is_cast and site.max_m is None else []
    choices = [*rivals.choices(site, origin, with_aten), *templates, *ours]
    name = "sparse_mm" if site.spec.sparse else "mixed_mm"
    selected = autotune_select_algorithm(name, choices, site.inputs, site.layout)
    result = selected[0] if isinstance(selected, tuple) else selected  # torch 2.14 returns the choice too

    # Inductor may put the choice off until it can weigh fusions, but by then a winner must be a single call.
    deferred = getattr(result.data, "data", None)
    if isinstance(deferred, ir.MultiTemplateBuffer):
        winner, _ = deferred.get_min_choice()
        if isinstance(winner, rivals.Rival):
            return winner.output_node()
    return result


def _site(spec: GemmSpec, a: Any, b: Any, inputs: list[Any]) -> Site:
    (m, k), (_, n) = a.get_size(), b.get_size()
    sides, rest = inputs[: spec.side_operands], inputs[spec.side_operands :]
    if spec.semi_structured:
        sides = [_as_metadata(sides[0], n, k)]
    if spec.sparse or (spec.weights and spec.weights.group_size):
        sides = [_readable(side, Layout.ROW) for side in sides]
    else:
        sides = [_in_memory(expand(ir.TensorBox(_in_memory(side)), [1, n])) for side in sides]
    nodes = [_readable(a, spec.a_layout), _readable(b, spec.b_layout), *sides, *map(_in_memory, rest)]
    layout = ir.FixedLayout(a.get_device(), a.get_dtype(), [m, n])
    return Site(nodes, layout, spec, Problem(*hints([m, n, k])), upper_bound(m))


def _as_metadata(meta: Any, n: Any, k: Any) -> Any:
    """The memory of torch's int16 [N, K / 16], as the bytes that `semi_structured_shape` describes."""
    contiguous = ir.TensorBox(_in_memory(ir.ExternKernel.require_contiguous(meta)))
    size, stride = [ir.FloorDiv(k, SEMI_STRUCTURED_DEPTH), 2 * n], [2 * n, 1]
    return to_dtype_bitcast(as_strided(contiguous, size, stride, contiguous.get_layout().offset), torch.uint8)


def _in_memory(x: Any) -> Any:
    node = ir.ExternKernel.realize_input(x)
    if isinstance(node, ir.TensorBox):  # a number, which has just become a constant buffer
        node = node.data
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        node.freeze_layout()
    return node


def _readable(x: Any, layout: Layout) -> Any:
    """The matrix, or a copy, with lines that are contiguous and start on 16 bytes."""
    inner = 1 if layout is Layout.ROW else 0
    unit = ALIGNMENT_BYTES // x.get_dtype().itemsize
    pitch = ir.FloorDiv(x.get_size()[inner] + unit - 1, unit) * unit
    node = _in_memory(x)
    if not _is_readable(node, layout, inner, unit):
        strides = [pitch, 1] if layout is Layout.ROW else [1, pitch]
        node = ir.ExternKernel.require_exact_strides(ir.ExternKernel.copy_input(node), strides)
    return _in_memory(node)


def _is_readable(node: Any, layout: Layout, inner: int, unit: int) -> bool:
    try:
        if layout_of("it", *strided(node), layout, node.get_dtype().itemsize) is not layout:
            return False
    except UnsupportedError:
        return False
    if not sympy.sympify(node.get_size()[inner]).is_number:  # the weight's stride is symbolic too, and cannot be helped
        return True
    steps = [node.get_layout().offset, 0 if node.get_size()[1 - inner] == 1 else node.get_stride()[1 - inner]]
    return all(V.graph.sizevars.statically_known_multiple_of(sympy.sympify(step), unit) for step in steps)
