"""The tensor that stands in for a quantised layer's weight."""

from __future__ import annotations

import torch

from cutlass_backend.errors import WeightError
from cutlass_backend.runtime import compressed
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.spec import WeightFormat
from cutlass_backend.weights import header, matmul, products
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.codes import pack_codes
from cutlass_backend.weights.op import mixed_mm
from cutlass_backend.weights.operands import ACTIVATION_DTYPES
from cutlass_backend.weights.packing import CODE_PITCH, PART_NAMES, SIDE_PITCH, Packing, Parts

_Optional = torch.Tensor | None


class PackedWeight(CompressedWeight):
    """A quantised [N, K] matrix, with the shape and dtype of the weight that it replaces."""

    PART_NAMES = PART_NAMES

    codes: torch.Tensor
    scales: torch.Tensor
    points: torch.Tensor | None
    offsets: torch.Tensor | None
    order: torch.Tensor | None
    packing: Packing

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
    def format(self) -> WeightFormat:
        return self.packing.format(self.parts)

    def operands(self) -> tuple[torch.Tensor, torch.Tensor, _Optional, _Optional]:
        """`b`, scales, points and offsets for `mixed_mm`: views that leave out the padding."""
        self.check_headers()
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
        return self.to_dense(dtype)

    def project(self, rows: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
        if self.order is not None:
            rows = rows.index_select(1, self.order)
        if products.is_unobserved(rows, self.codes, bias):
            return matmul.matmul(rows, *self.operands(), bias, self.packing.group_size, activation)
        return activate(mixed_mm(rows, *self.operands(), bias, self.packing.group_size), activation)

    def expand_parts(self, dtype: torch.dtype) -> torch.Tensor:
        operands = [x for x in self.operands() if x is not None]
        dense = compressed.dequantize(self.format, self.packing.k, *operands, dtype=dtype).t()
        return dense if self.order is None else dense.index_select(1, self.order.argsort())

    def describe(self) -> str:
        weights = self.format
        groups = f"in groups of {weights.group_size}" if weights.group_size else "per channel"
        extras = [name for name in self.parts if name not in ("codes", "scales")] + ["transposed"] * self.transposed
        return ", ".join([f"{weights.dtype} {list(self.shape)} {groups}", *extras])

    def saved(self) -> tuple[str, Parts]:
        return header.write(self.parts, self.packing, self.dtype), self.parts

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"
