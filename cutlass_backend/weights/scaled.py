"""The tensor that stands in for the weight of a layer whose activations are quantised too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from cutlass_backend.errors import WeightError
from cutlass_backend.runtime.compressed import to_dense, to_metadata
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.runtime.operands import dtype_of, weight_type_of
from cutlass_backend.spec import WeightFormat, WeightType
from cutlass_backend.spec.formats import kept_values
from cutlass_backend.weights import header, products, scaled_matmul, tokens
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.packing import CODE_PITCH, Parts, ScaledExtents
from cutlass_backend.weights.scaled_op import scaled_mm


class ScaledWeight(CompressedWeight):
    """An [N, K] matrix in int8 or FP8, perhaps 2:4, with a scale for each channel.

    What it multiplies is first rounded to the same type, with a scale for each token.
    """

    PART_NAMES = ("codes", "scales", "metadata")

    codes: torch.Tensor
    scales: torch.Tensor
    metadata: torch.Tensor | None
    packing: ScaledExtents

    @classmethod
    def from_saved(
        cls, parts: Parts, extents: ScaledExtents, dtype: torch.dtype, transposed: bool = False
    ) -> ScaledWeight:
        """From codes and scales, and for a 2:4 weight metadata or positions. Only positions are copied."""
        metadata = {"metadata": to_metadata(parts["positions"], 1)} if "positions" in parts else {}
        return cls(parts | metadata, extents, dtype, transposed)

    @classmethod
    def from_packed(cls, weight: PackedWeight, activations: WeightType) -> ScaledWeight:
        """The same codes and scales. Raises WeightError."""
        n, k, group_size = weight.packing
        if weight.format.dtype is not activations or group_size or weight.parts.keys() != {"codes", "scales"}:
            raise WeightError(
                f"activations='{activations}' needs {activations} weights with one scale per channel and no zeros, "
                f"but its weight is {weight.describe()}"
            )
        return cls.from_saved(weight.parts, ScaledExtents(n, k), weight.dtype)

    @property
    def activations(self) -> WeightType:
        return weight_type_of(self.codes.dtype)

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(self.activations, scale_dtype=dtype_of(self.scales.dtype))

    def saved(self) -> tuple[str, Parts]:
        return header.write_scaled(self.parts, self.packing, self.dtype), self.parts

    def operands(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """`b`, its metadata and its scales, for `scaled_mm`. They keep the zeros that pad K to a multiple of 16."""
        self.check_headers()
        n, k = self.packing
        codes, scales, width = self.codes, self.scales, kept_values(k + -k % CODE_PITCH)
        if self.metadata is not None and width % CODE_PITCH:
            codes = codes[:, :width]
        return codes.t(), self.metadata, scales if scales.shape[1] == n else scales[:, :n]

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The plain tensor that this stands for, rounded once."""
        return self.to_dense(dtype)

    def project(self, rows: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
        if products.is_unobserved(rows, self.codes, bias):
            return scaled_matmul.matmul(*_arguments(rows, bias, *self.operands()), activation=activation)
        if products.needs_gradient(rows, bias):
            return activate(_straight_through(rows, bias, *self.operands()), activation)
        return activate(scaled_mm(*_arguments(rows, bias, *self.operands())), activation)

    def project_in_torch(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)  # 16 bits would round each code times its scale again
        codes, scales = tokens.quantize(x.detach().reshape(-1, self.packing.k), self.codes.dtype)
        # The second term is zero, and passes derivatives straight through the rounding.
        rounded = (codes.to(wide) * scales).view(x.shape) + (x - x.detach())
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return super().project_in_torch(rounded, None if bias is None else bias.to(wide)).to(x.dtype)

    def expand_parts(self, dtype: torch.dtype) -> torch.Tensor:
        return _dequantize(self.packing.k, dtype, *self.operands()).t()

    def describe(self) -> str:
        sparsity = "" if self.metadata is None else " 2:4"
        kind = f"{self.activations}{sparsity} {list(self.shape)} for {self.activations} activations"
        return kind + ", transposed" * self.transposed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ScaledWeight({self.describe()}, dtype={self.dtype}, device={self.device})"


def _arguments(
    rows: torch.Tensor, bias: torch.Tensor | None, b: torch.Tensor, metadata: torch.Tensor | None, scales: torch.Tensor
) -> tuple[Any, ...]:
    """Those of `scaled_mm`."""
    padding = -rows.shape[1] % CODE_PITCH
    a, a_scales = tokens.quantize(functional.pad(rows, (0, padding)) if padding else rows.contiguous(), b.dtype)
    return a, b, metadata, a_scales, scales, bias, rows.dtype


def _dequantize(
    k: int, dtype: torch.dtype, b: torch.Tensor, metadata: torch.Tensor | None, scales: torch.Tensor
) -> torch.Tensor:
    """[K, N]."""
    codes = b[:k] if metadata is None else to_dense(k, b, metadata)
    return (codes.to(torch.promote_types(dtype, torch.float32)) * scales).to(dtype)


class _StraightThrough(torch.autograd.Function):
    """Rounding has no useful gradient, so the activations get the one that they would have without it."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, bias: torch.Tensor | None, *weight: Any) -> Any:
        ctx.k = rows.shape[1]
        ctx.save_for_backward(*weight)
        return scaled_mm(*_arguments(rows.detach(), None if bias is None else bias.detach(), *weight))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs_rows, needs_bias = ctx.needs_input_grad[:2]
        grad_rows = grad @ _dequantize(ctx.k, grad.dtype, *ctx.saved_tensors).t() if needs_rows else None
        return grad_rows, grad.sum(0) if needs_bias else None, None, None, None


_straight_through: Callable[..., torch.Tensor] = _StraightThrough.apply
