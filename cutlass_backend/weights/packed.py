"""The tensor that stands in for a quantised layer's weight."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cutlass_backend.errors import WeightError
from cutlass_backend.runtime import quantized
from cutlass_backend.spec import WeightFormat
from cutlass_backend.weights.codes import pack_codes
from cutlass_backend.weights.operands import ACTIVATION_DTYPES
from cutlass_backend.weights.packing import CODE_PITCH, PART_NAMES, SIDE_PITCH, Packing, Parts

_Optional = torch.Tensor | None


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
    def __new__(cls, parts: Parts, packing: Packing, dtype: torch.dtype, transposed: bool = False) -> PackedWeight:
        shape = (packing.k, packing.n) if transposed else (packing.n, packing.k)
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts["codes"].device)

    def __init__(self, parts: Parts, packing: Packing, dtype: torch.dtype, transposed: bool = False) -> None:
        vars(self).update({name: parts.get(name) for name in PART_NAMES}, packing=packing, transposed=transposed)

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

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].parts, args[0].packing, args[0].dtype)
        raise NotImplementedError(func)
