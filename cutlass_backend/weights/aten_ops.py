"""The ATen ops that a quantised or 2:4 weight can do. Any other is refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from cutlass_backend.errors import FormatError, UnsupportedError
from cutlass_backend.weights import products
from cutlass_backend.weights.operands import ACTIVATION_DTYPES

if TYPE_CHECKING:
    from cutlass_backend.weights.base import CompressedWeight

aten = torch.ops.aten


def dispatch(
    kind: type[CompressedWeight], func: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if func in _FACTORIES:
        return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    # In inference mode, composite ops such as `to` arrive whole.
    result = _HANDLERS.get(func, func.decompose)(*args, **kwargs)
    if result is NotImplemented:
        raise UnsupportedError(f"a packed weight cannot do {func}; {_advice(kind)}")
    return result


def set_data(weight: torch.Tensor, source: torch.Tensor) -> None:
    """`weight.data = source`, which by itself would change the wrapper and leave the parts."""
    if not (_is_packed(weight) and _is_packed(source)):
        raise UnsupportedError("`.data = ...` cannot make a packed weight dense, or the reverse; set a new Parameter")
    if type(weight) is not type(source):
        raise UnsupportedError(
            "`.data = ...` cannot make a quantised weight 2:4, or the reverse, or change how it treats "
            "activations; set a new Parameter"
        )
    torch.Tensor.data.__set__(weight, source)  # type: ignore[attr-defined]
    vars(weight).update({name: value for name, value in vars(source).items() if name != "_is_param"})


def check_alike(target: object, source: object) -> None:
    """Raises FormatError unless both are dense, or are packed alike but for the dtype of their scales or values."""
    wanted, found = _describe(target), _describe(source)
    if wanted != found:
        raise FormatError(
            f"the weight is {wanted}, but the one to be loaded is {found}; "
            "convert both alike, or load the state dict with assign=True"
        )


def _is_packed(x: object) -> TypeGuard[CompressedWeight]:
    return hasattr(x, "packing")


def _describe(x: object) -> str:
    return x.describe() if _is_packed(x) else "dense"


def _advice(kind: type[CompressedWeight]) -> str:
    method = "to_dense" if kind.IS_SPARSE else "dequantize"
    return f"call its {method}() for a plain tensor, or leave this layer out with filter_fn"


def _view(weight: CompressedWeight, flip: bool = False) -> CompressedWeight:
    with torch.inference_mode(weight.is_inference()):  # a view shares its base's version counter, or lack of one
        view = type(weight)(weight.parts, weight.packing, weight.dtype, weight.transposed != flip)
    view.headers = weight.headers
    return view


def _remake(weight: CompressedWeight, make: Callable[..., torch.Tensor], dtype: torch.dtype | None, **how: Any) -> Any:
    """To a quantised weight a new dtype is only a label: scales keep their own, so a cast loses nothing."""
    if (dtype or weight.dtype) not in ACTIVATION_DTYPES:
        raise UnsupportedError(f"a packed weight cannot become {dtype}; {_advice(type(weight))}")
    parts = {
        name: make(x, dtype=dtype if name in weight.CAST_PARTS else None, **how) for name, x in weight.parts.items()
    }
    return type(weight)(parts, weight.packing, dtype or weight.dtype, weight.transposed)


def _to_copy(
    weight: CompressedWeight, dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False, **_: Any
) -> Any:
    weight.check_headers()
    return _remake(weight, torch.Tensor.to, dtype, device=device or weight.device, non_blocking=non_blocking, copy=True)


def _empty_like(weight: CompressedWeight, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    return _remake(weight, torch.empty_like, dtype, device=device)


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not _is_packed(target):
        return NotImplemented
    if not _is_packed(source):
        raise UnsupportedError("a dense tensor cannot be copied into a packed weight; convert it after loading it")
    check_alike(target, source)
    source.check_headers()
    for name, part in target.parts.items():
        if (found := getattr(source, name).dtype) != part.dtype and name not in target.CAST_PARTS:
            raise FormatError(f"{name} of {found} cannot be copied into {name} of {part.dtype}")
    for name, part in target.parts.items():
        part.copy_(getattr(source, name), non_blocking)
    target.headers.reset()
    return target


def _mm(left: torch.Tensor, right: torch.Tensor) -> Any:
    if _is_packed(left):
        return NotImplemented if _is_packed(right) else products.linear(right.t(), left).t().contiguous()
    return products.matmul(left, right) if _is_packed(right) else NotImplemented


def _addmm(addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if _is_packed(right) and not _is_packed(left) and addend.shape == right.shape[1:] and alpha == beta == 1:
        return products.linear(left, _view(right, flip=True), addend)
    product = torch.mm(left, right) * alpha
    return product.add(addend, alpha=beta) if beta else product


_FACTORIES = (aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _view,
    aten.detach.default: _view,
    aten.t.default: lambda weight: _view(weight, flip=True),
    aten.transpose.int: lambda weight, first, second: _view(weight, flip=(0, 1)[first] != (0, 1)[second]),
    aten.permute.default: lambda weight, dims: _view(weight, flip=(0, 1)[dims[0]] == 1),
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    aten.mm.default: _mm,
    aten.mv.default: lambda weight, x: products.linear(x, weight),
    aten.addmm.default: _addmm,
}
