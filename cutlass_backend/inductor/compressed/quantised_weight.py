"""Follows a GEMM's right operand back to the 8-bit codes and the scales that it was made from.

The walk names each dimension of the node that it has reached: "k", "n", "b" for a batch that shares the
weight, and "g" and "i" where K is split into groups and the index within a group.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import CAST, RESHAPES, View, aten, is_view, same_sizes

_EXACT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # each holds every 8-bit code
_REARRANGEMENTS = (CAST, aten.cat.default, aten.constant_pad_nd.default)


class Weight(NamedTuple):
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
    """Whether it is an elementwise function of 8-bit values, in whatever way."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        x = node.meta.get("val")
        if isinstance(x, torch.Tensor) and x.element_size() == 1 and x.dtype != torch.bool:
            return True
        if is_view(node) or node.target in _REARRANGEMENTS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            pending += [operand for operand in node.all_input_nodes if operand not in seen]
            seen.update(node.all_input_nodes)
    return False


def read_weight(operand: Node) -> Weight:
    """Raises UnsupportedError with the reason."""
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
    return Weight(codes) if scales is None else Weight(codes, *_read_scales(scales, k))


def _factors(product: _Labelled) -> tuple[_Labelled, _Labelled]:
    """The codes' side, then the scales'."""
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
    """Through one op that changes no value."""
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
