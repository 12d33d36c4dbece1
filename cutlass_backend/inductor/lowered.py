"""Reads a GEMM that Inductor is about to race, from its ATen choice."""

from collections.abc import Callable
from functools import partial

from torch._inductor import ir
from torch._inductor.select_algorithm import ExternKernelCaller
from torch._inductor.virtualized import V

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import convolution, gemms, notes, precision, site, specs
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime.operands import broadcast_of


def read(aten: ExternKernelCaller) -> Site:
    """Raises UnsupportedError with the reason."""
    return _READERS[aten.name](aten)


def _read_product(aten: ExternKernelCaller) -> Site:
    if V.graph.current_node.target is convolution.CONVOLUTION:  # which Inductor has made an mm
        V.graph.current_node.meta.pop(notes.KEY, None)  # so it is not declined after all
        precision.check_convolution(aten.layout.dtype)
    nodes = aten.input_nodes
    order = [-2, -1, *range(len(nodes) - 2)]  # ATen's is ([bias,] a, b)
    factors = {name: aten.kwargs.get(name, 1) for name in ("alpha", "beta")}
    spec = specs.product(*(_matrix(nodes[index]) for index in order), out_dtype=aten.layout.dtype, **factors)
    return Site.of(nodes, aten.layout, spec, order[: 2 + len(spec.epilogue.inputs)])


def _read_scaled_mm(aten: ExternKernelCaller) -> Site:
    gemms.check_scale_result(V.graph.current_node)  # the choice does not have it
    operands, is_fast = map(_matrix, aten.input_nodes), aten.kwargs["use_fast_accum"]
    spec = specs.scaled_product(*operands, out_dtype=aten.layout.dtype, use_fast_accum=is_fast)
    return Site.of(aten.input_nodes, aten.layout, spec)


def _refuse(_aten: ExternKernelCaller) -> Site:
    raise UnsupportedError("there are no kernels for this op")


def _matrix(node: ir.IRNode) -> specs.Matrix:
    size, broadcast = site.hints(node.get_size()), broadcast_of(node.get_size(), node.get_stride())
    return specs.Matrix(node.get_device_or_error(), node.get_dtype(), size, broadcast, partial(site.strided, node))


_READERS: dict[str, Callable[[ExternKernelCaller], Site]] = {
    **dict.fromkeys(["mm", "mm_dtype", "addmm", "bmm", "bmm_dtype", "baddbmm", "_int_mm"], _read_product),
    "_scaled_mm": _read_scaled_mm,
    **dict.fromkeys(["_mm_plus_mm", "_grouped_mm"], _refuse),
}
ATEN_NAMES = list(_READERS)
