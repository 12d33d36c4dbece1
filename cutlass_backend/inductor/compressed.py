"""Finds the parts of a quantised or 2:4 GEMM in the nodes around one of ATen's ops.

The walk from a dequantised weight back to its codes and scales labels each dimension of the node that it has reached:
"k", "n", "b" for a batch that shares the weight, and where K is split, "g" and "i" for a group and an index in it.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.specs import check_activations
from cutlass_backend.inductor.views import (
    CAST,
    RESHAPES,
    ResultView,
    View,
    aten,
    hints,
    is_pointwise,
    is_view,
    same_sizes,
    value,
)
from cutlass_backend.runtime.operands import TORCH_DTYPES

_EXACT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # each holds every 8-bit code
_KEEP_VALUES = (aten.cat.default, aten.constant_pad_nd.default)
SEMI_STRUCTURED_OPS = [aten._sparse_semi_structured_mm.default, aten._sparse_semi_structured_addmm.default]
_VALUES_PER_META = 8  # kept values that one int16 of metadata describes


class QuantisedWeight(NamedTuple):
    codes: View  # [K, N]
    scales: View | None = None  # broadcasts to [groups, N]
    group_size: int | None = None


class _Labelled(NamedTuple):
    node: Node
    axes: str

    def extent(self, axis: str) -> Any:
        return value(self.node).shape[self.axes.index(axis)] if axis in self.axes else 1

    def varies_along(self, axes: str) -> bool:
        return not all(same_sizes([self.extent(axis)], [1]) for axis in axes)

    def order(self, axes: str) -> list[int]:
        return [self.axes.index(axis) for axis in axes if axis in self.axes]


def is_quantised(node: Node) -> bool:
    """Whether a node is any elementwise function of 8-bit values."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        x = node.meta.get("val")
        if isinstance(x, torch.Tensor) and x.element_size() == 1 and x.dtype != torch.bool:
            return True
        if is_view(node) or node.target in _KEEP_VALUES or is_pointwise(node):
            pending += [operand for operand in node.all_input_nodes if operand not in seen]
            seen.update(node.all_input_nodes)
    return False


def read_quantised_weight(operand: Node) -> QuantisedWeight:
    """Follows a GEMM's `b` back to the 8-bit codes and scales that it was made from. Raises UnsupportedError."""
    *batch, k, n = value(operand).shape
    at, scales = _Labelled(operand, "b" * len(batch) + "kn"), None
    while value(at.node).dtype in _EXACT_DTYPES:
        if len(at.node.users) > 1:
            raise UnsupportedError("the dequantised weight has another user, so it is written to memory anyway")
        if at.node.target is aten.mul.Tensor and scales is None:
            at, scales = _factors(at)
        else:
            at = _step_back(at)

    if "b" in at.axes:
        raise UnsupportedError("each matrix of the batch has its own weight")
    if not same_sizes([at.extent("k") * at.extent("g") * at.extent("i"), at.extent("n")], [k, n]):
        raise UnsupportedError("the codes are broadcast")
    codes = View(at.node).then(aten.permute.default, at.order("kgin"))
    if "g" in at.axes:
        codes = codes.then(aten.reshape.default, [_static(k), -1])
        if codes.value.untyped_storage() is not value(at.node).untyped_storage():
            raise UnsupportedError("the groups of codes do not follow each other in memory")
    return QuantisedWeight(codes) if scales is None else QuantisedWeight(codes, *_read_scales(scales, k))


def _factors(product: _Labelled) -> tuple[_Labelled, _Labelled]:
    """Splits a multiplication into the operand that holds the codes, and the one that holds the scales."""
    if len(product.node.all_input_nodes) != 2 or not all(torch.is_tensor(value(x)) for x in product.node.args):
        raise UnsupportedError("the weight is scaled by a number, not by a tensor")
    factors = sorted(product.node.all_input_nodes, key=lambda node: (is_quantised(node), value(node).dim()))
    scales, codes = (_before_broadcast(node, product.axes) for node in factors)
    return codes, scales


def _read_scales(at: _Labelled, k: Any) -> tuple[View, int | None]:
    try:
        while at.varies_along("bki"):  # undoes a `repeat_interleave` or an `expand`
            at = _step_back(at)
    except UnsupportedError:
        raise UnsupportedError("the scales are neither per channel nor per group along K") from None
    groups = _static(at.extent("g"))
    scales = View.without_casts(at.node).arranged(at.order("bkgin"), [groups, -1])
    return scales, _static(k) // groups if groups > 1 else None


def _step_back(at: _Labelled) -> _Labelled:
    """Steps from a node to its operand, through one op that changes no value."""
    node, axes = at
    operand: Any = node.args[0] if node.args else None
    if node.target in (CAST, aten.clone.default, aten.expand.default):
        return _before_broadcast(operand, axes)
    if node.target is aten.permute.default:
        dims: Any = node.args[1]
        moved = sorted(zip((dim % len(axes) for dim in dims), axes, strict=True))
        return _Labelled(operand, "".join(axis for _, axis in moved))
    if node.target in RESHAPES:
        before, after = value(operand).shape, value(node).shape
        if same_sizes(before, after):
            return _Labelled(operand, axes)
        if "k" in axes and _splits(after, axes.index("k"), before):
            return _Labelled(operand, axes.replace("k", "gi"))
        if "gi" in axes and _splits(before, axes.index("g"), after):
            return _Labelled(operand, axes.replace("gi", "k"))
    advice = "; `repack_` converts torchao's weights with zero points" if node.target is aten.sub.Tensor else ""
    raise UnsupportedError(f"the weight goes through {node.target}, which is more than a cast and one scale{advice}")


def _before_broadcast(node: Node, axes: str) -> _Labelled:
    return _Labelled(node, axes[len(axes) - value(node).dim() :])


def _splits(whole: torch.Size, dim: int, split: torch.Size) -> bool:
    """Whether `split` is `whole` with one dimension in two."""
    return len(split) == len(whole) + 1 and same_sizes(whole[:dim] + whole[dim + 1 :], split[:dim] + split[dim + 2 :])


def _static(size: int | torch.SymInt) -> int:
    known = size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size
    if known is None:
        raise UnsupportedError("the weight is split into groups, and their size or number is symbolic")
    return int(known)


def with_scales_and_bias(
    gemm: Node, dtype: torch.dtype, weight: QuantisedWeight, bias: View | None
) -> tuple[QuantisedWeight, View | None, Node, ResultView]:
    """Takes in the per-channel scales and the bias that follow a GEMM, as far as leaves a result in `dtype`.

    Returns the weight and the bias, the last node that was taken in, and that node's view of the GEMM's output.
    """
    result, result_view = gemm, ResultView()
    longest = weight, bias, result, result_view
    while len(result.users) == 1:
        user: Any = next(iter(result.users))
        if user.target in RESHAPES and same_sizes(value(user).shape[-1:], value(result).shape[-1:]):
            result_view = ResultView(tuple(user.args[1]))
        elif user.target in (aten.mul.Tensor, aten.add.Tensor) and not (user.kwargs or bias):
            vector = _per_channel_operand(user, result)
            if vector and user.target is aten.add.Tensor:
                bias = vector
            elif vector and not weight.scales:
                weight = weight._replace(scales=vector)
            else:
                break
        elif user.target is not CAST or value(user).dtype not in (dtype, torch.float32):
            break
        result = user
        if value(result).dtype == dtype:
            longest = weight, bias, result, result_view
    return longest


def _per_channel_operand(node: Node, result: Node) -> View | None:
    """The per-channel vector that `node` adds or multiplies, if it is stored. Inductor fuses a computed one."""
    others = [x for x in node.all_input_nodes if x is not result and torch.is_tensor(value(x))]
    if len(others) != 1 or not same_sizes(value(node).shape, value(result).shape):
        return None
    view = View.without_casts(others[0])
    x = view.value
    is_readable = view.is_stored and x.dtype in TORCH_DTYPES.values() and x.device == value(result).device
    is_vector = same_sizes([prod(x.shape[:-1])], [1])
    return view.arranged([*range(x.dim())], [-1]) if is_readable and is_vector else None


def check_semi_structured(values: torch.Tensor, meta: torch.Tensor, dense: Node) -> None:
    """Raises UnsupportedError unless we can read these operands of a `SparseSemiStructuredTensorCUTLASS` op."""
    check_activations(value(dense))
    if values.dtype != value(dense).dtype:
        raise UnsupportedError("the operands differ in dtype")
    (n, kept), described = hints(values.shape), hints([*meta.shape, *meta.stride()])
    if meta.dtype != torch.int16 or described != [n, kept // _VALUES_PER_META, kept // _VALUES_PER_META, 1]:
        raise UnsupportedError("the metadata is not a contiguous int16 [N, K / 16]")
    # An operand that the graph computes can be written in either order, but an input would need a transposing copy.
    if _is_input(dense) and hints(value(dense).stride())[0] != 1:
        raise UnsupportedError("the dense operand is not contiguous along K")


def semi_structured_as_linear(gemm: Any) -> tuple[View, Node, bool]:
    """Returns the [M, K] activations, the last node that the match covers, and whether that node is [N, M].

    For a linear layer, torch pads `x` to a multiple of 8 rows, computes `weight @ x.T`, and slices and transposes the
    result. Our kernels take any M and write [M, N], so the match covers all of those steps that have no other user.
    """
    dense = gemm.args[-1]
    a = View(dense.args[0]) if _is_transpose(dense) else View(dense).then(aten.permute.default, [1, 0])
    unpadded = _without_padding(a)
    n = value(gemm).shape[0]
    longest = a, gemm, True
    node, is_transposed = gemm, True
    while len(node.users) == 1 and _keeps_a_corner(node := next(iter(node.users))):
        is_transposed ^= _is_transpose(node)
        shape = value(node).shape[:: -1 if is_transposed else 1]
        for rows in (a, unpadded):
            if same_sizes(shape, [rows.value.shape[0], n]):
                longest = rows, node, is_transposed
    return longest


def _without_padding(a: View) -> View:
    if a.steps or a.source.target is not aten.constant_pad_nd.default:
        return a
    pad: Any = a.source
    x, padding = pad.args[:2]
    only_appends_rows = not any(padding[::2]) and same_sizes(value(x).shape[1:], a.value.shape[1:])
    return View(x) if only_appends_rows else a


def _keeps_a_corner(node: Node) -> bool:
    """Whether a node is its operand's first rows and columns, perhaps transposed."""
    if node.target is aten.slice.Tensor:
        return not node.kwargs and node.args[2:3] in ((), (0,), (None,)) and node.args[4:] in ((), (1,))
    return node.target in (aten.alias.default, aten.clone.default) or _is_transpose(node)


def _is_transpose(node: Node) -> bool:
    return node.target is aten.permute.default and node.args[1] == [1, 0]


def _is_input(node: Any) -> bool:
    return _is_input(node.args[0]) if is_view(node) else node.op == "placeholder"
