"""Quantised weights in plain torch: the int4 layout, and the values that codes stand for."""

import torch
from torch.nn import functional

from cutlass_backend.spec import WeightFormat, WeightType, Zeros
from cutlass_backend.spec.weights import INT4_CHUNK

CODE_DTYPES = {WeightType.INT4: torch.uint8, WeightType.INT8: torch.int8, WeightType.FP8: torch.float8_e4m3fn}
_INT4_BIAS = 8


def pack_int4(codes: torch.Tensor) -> torch.Tensor:
    """From integers in [-8, 7], as [N, K], to uint8 [N, 16 * ceil(K / 32)].

    Each row stays a row. Of 32 consecutive codes, number 8p + 2t + h is stored plus 8, at bit 16h + 4p of
    32-bit word t. That word is what lane t of a quad feeds to two MMAs, whether by `mma.sync` or by WGMMA.
    """
    nibbles = (functional.pad(codes, (0, -codes.shape[1] % INT4_CHUNK)) + _INT4_BIAS).to(torch.uint8)
    low, high = nibbles.unflatten(1, (-1, 2, 2, 8)).unbind(3)
    return torch.bitwise_or(low, high << 4).transpose(2, 3).flatten(1).contiguous()


def unpack_int4(packed: torch.Tensor, k: int) -> torch.Tensor:
    """The inverse of `pack_int4`, as int8."""
    pairs = packed.unflatten(1, (-1, 8, 2)).transpose(2, 3)
    return torch.stack([pairs & 15, pairs >> 4], 3).flatten(1)[:, :k].to(torch.int8) - _INT4_BIAS


def dequantize(
    weights: WeightFormat, k: int, b: torch.Tensor, *sides: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The [K, N] matrix that `b`, its scales and its zeros stand for: computed in fp32 or better, rounded once."""
    codes = unpack_int4(b.t(), k) if weights.dtype is WeightType.INT4 else b.t()
    if not sides:
        return codes.to(dtype).t()
    # Codes are exact in any dtype, and a lone product is rounded once in any, so only zeros need the wider copy.
    values = codes.to(dtype if weights.zeros is Zeros.NONE else torch.promote_types(dtype, torch.float32))
    size = weights.group_size or k
    if ragged := -k % max(size, 1):
        values = functional.pad(values, (0, ragged))
    values = torch.unflatten(values, 1, (weights.groups(k), size))
    scales, *zeros = (torch.atleast_2d(side).t().unsqueeze(2) for side in sides)
    if weights.zeros is Zeros.POINT:
        values -= zeros[0]
    values *= scales
    if weights.zeros is Zeros.OFFSET:
        values += zeros[0]
    return values.flatten(1)[:, :k].to(dtype).t()
