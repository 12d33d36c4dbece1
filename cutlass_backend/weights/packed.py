"""The tensor that stands in for a quantised layer's weight."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, cast

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.errors import WeightError
from cutlass_backend.runtime import quantized
from cutlass_backend.spec import WeightFormat
from cutlass_backend.weights import aten_ops, attention, header, pickling, products
from cutlass_backend.weights.codes import pack_codes
from cutlass_backend.weights.operands import ACTIVATION_DTYPES
from cutlass_backend.weights.packing import CODE_PITCH, PART_NAMES, SIDE_PITCH, Packing, Parts

_Optional = torch.Tensor | None
_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class PackedWeight(torch.Tensor):
    """A quantised [N, K] matrix, with the shape and dtype of the weight that it replaces."""

    codes: torch.Tensor
    scales: torch.Tensor
    points: torch.Tensor | None
    offsets: torch.Tensor | None
    order: torch.Tensor | None
    packing: Packing
    transposed: bool

    @staticmethod
    def __new__(
        cls,
        parts: Parts,
        packing: Packing,
        dtype: torch.dtype,
        transposed: bool = False,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> PackedWeight:
        """`size` and `stride` are for tracers, which may make them symbolic."""
        size = size or ((packing.k, packing.n) if transposed else (packing.n, packing.k))
        self = torch.Tensor._make_wrapper_subclass(cls, size, stride, dtype=dtype, device=parts["codes"].device)
        vars(self).update({name: parts.get(name) for name in PART_NAMES}, packing=packing, transposed=transposed)
        return self

    @classmethod
    def from_codes(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        *,
        dtype: torch.dtype,
        bits: int | None = None,
        group_size: int | None = None,
        points: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        order: torch.Tensor | None = None,
    ) -> PackedWeight:
        """Packs `(codes - points) * scales` or `codes * scales + offsets`, and changes no value.

        `codes` is [N, K], in float8_e4m3fn or int8; with `bits=4` they lie in [-8, 7]. The others are [N, groups],
        where `group_size` is a multiple of 32, or None for one group. Column j multiplies `x[..., order[j]]`.
        Raises WeightError.
        """
        if dtype not in ACTIVATION_DTYPES:
            raise WeightError(f"a weight's dtype must be bfloat16, float16, float32 or float64, not {dtype}")
        zeros = {name: x for name, x in (("points", points), ("offsets", offsets)) if x is not None}
        with torch.inference_mode(False):  # or it could never be used with gradients
            return cls(*pack_codes(codes, {"scales": scales, **zeros}, bits, group_size, order), dtype)

    @property
    def parts(self) -> Parts:
        return {name: part for name in PART_NAMES if (part := getattr(self, name)) is not None}

    @property
    def format(self) -> WeightFormat:
        return self.packing.format(self.parts)

    @property
    def packed_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def operands(self) -> tuple[torch.Tensor, torch.Tensor, _Optional, _Optional]:
        """`b`, scales, points and offsets for `mixed_mm`: views that leave out the padding."""
        n, k, _ = self.packing
        codes, scales, points, offsets = self.codes, self.scales, self.points, self.offsets
        if k % CODE_PITCH and codes.dtype != torch.uint8:
            codes = codes[:, :k]
        if n % SIDE_PITCH:
            scales = scales[:, :n]
            points = None if points is None else points[:, :n]
            offsets = None if offsets is None else offsets[:, :n]
        return codes.t(), scales, points, offsets

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The plain tensor that this stands for, rounded once."""
        operands = [x for x in self.operands() if x is not None]
        dense = quantized.dequantize(self.format, self.packing.k, *operands, dtype=dtype or self.dtype).t()
        if self.order is not None:
            dense = dense.index_select(1, self.order.argsort())
        return dense.t() if self.transposed else dense.contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        if id(self) not in memo:
            parts = {name: copy.deepcopy(part, memo) for name, part in self.parts.items()}
            twin = PackedWeight(parts, self.packing, self.dtype, self.transposed)
            memo[id(self)] = nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
        return cast(PackedWeight, memo[id(self)])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        described = header.write(self.parts, self.packing, self.dtype)
        return pickling.rebuild, (described, self.parts, self.transposed, isinstance(self, nn.Parameter))

    def share_memory_(self) -> PackedWeight:
        for part in self.parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.codes.is_shared())

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Packing, torch.dtype, bool]]:
        return list(self.parts), (self.packing, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: Parts, context: tuple[Packing, torch.dtype, bool], *outer: Any) -> PackedWeight:
        return PackedWeight(parts, *context, *outer)

    def _stable_hash_for_caching(self) -> str:
        """For AOTAutograd's cache: the same in every process."""
        layouts = [(name, x.shape, x.stride(), x.dtype, x.device) for name, x in self.parts.items()]
        return hashlib.sha256(repr((layouts, self.__tensor_flatten__(), self.requires_grad)).encode()).hexdigest()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Products are caught whole, before autocast copies the weight or matmul expands it."""
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                x, weight, bias = _linear_arguments(*args, **(kwargs or {}))
                if isinstance(weight, cls) and not isinstance(x, cls):
                    return products.linear(x, weight, bias)
            elif func in _MATMULS and len(args) == 2 and not kwargs:
                if isinstance(args[1], cls) and not isinstance(args[0], cls):
                    return products.matmul(*args)
            elif func == _SET_DATA:
                return aten_ops.set_data(*args)
            return attention.UNFUSED.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: torch._ops.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return aten_ops.dispatch(func, args, kwargs or {})


def _linear_arguments(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias
