"""Quantised and 2:4 weights in plain torch: the layouts that the kernels read, and the values that they stand for.

A 2:4 weight's positions are uint8 [N, ceil(K / 8)], whatever the arch. Each group of four has a nibble, low nibble
first, which holds the indices of its two values: the earlier in the low two bits. Metadata is the same nibbles, in the
order in which the tensor cores read them.
"""

import torch
from torch.nn import functional

from cutlass_backend.spec import GemmSpec, WeightFormat, WeightType, Zeros
from cutlass_backend.spec.formats import ATOM_CHANNELS, INT4_CHUNK, METADATA_BYTES, kept_values, metadata_shape

CODE_DTYPES = {WeightType.INT4: torch.uint8, WeightType.INT8: torch.int8, WeightType.FP8: torch.float8_e4m3fn}
LARGEST_CODES = {torch.int8: 127, torch.float8_e4m3fn: 448}
_INT4_BIAS = 8
_FIRST_TWO = 0x44  # both groups of a byte keep places 0 and 1, as padding does
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def scale_rows(rows: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Activations that need only a cast to be W8A8's codes of this dtype, and their fp32 scales [..., 1].

    A NaN or an infinity reaches its row's scale, and so that row's results.
    """
    values = rows.float()
    # A row of zeros needs a finite reciprocal. Dynamo would make a global float an input of the graph.
    smallest = torch.finfo(torch.float32).smallest_normal
    scales = (values.abs().amax(-1, keepdim=True) * (1 / LARGEST_CODES[dtype])).clamp_min(smallest)
    codes = values * scales.reciprocal()  # any excess over the largest code is far less than half a step
    return codes.round() if dtype == torch.int8 else codes, scales


def pack_int4(codes: torch.Tensor) -> torch.Tensor:
    """Packs integers in [-8, 7], as [N, K], into uint8 [N, 16 * ceil(K / 32)].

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
    weights: WeightFormat, k: int, b: torch.Tensor, *extras: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The [K, N] matrix that `b`, its scales and its zeros stand for: computed in fp32 or better, rounded once."""
    codes = unpack_int4(b.t(), k) if weights.dtype is WeightType.INT4 else b.t()
    if not extras:
        return codes.to(dtype).t()
    # Codes are exact in any dtype, and a lone product is rounded once in any, so only zeros need the wider copy.
    values = codes.to(dtype if weights.zeros is Zeros.NONE else torch.promote_types(dtype, torch.float32))
    size = weights.group_size or k
    if ragged := -k % max(size, 1):
        values = functional.pad(values, (0, ragged))
    values = torch.unflatten(values, 1, (weights.groups(k), size))
    scales, *zeros = (torch.atleast_2d(x).t().unsqueeze(2) for x in extras)
    if weights.zeros is Zeros.POINT:
        values -= zeros[0]
    values *= scales
    if weights.zeros is Zeros.OFFSET:
        values += zeros[0]
    return values.flatten(1)[:, :k].to(dtype).t()


def compress(weight: torch.Tensor, keep: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values [N, kept] and positions of `weight` [N, K], bit for bit.

    `keep` is true in at most two places of each group. Where it has fewer, the first of the others fill in.
    """
    k = weight.shape[1]
    bits, keep = (groups_of_four(x) for x in (weight.view(_BITS[weight.element_size()]), keep))
    spare = 2 - keep.sum(2, keepdim=True, dtype=torch.int8)
    first, second, third, fourth = (keep | ((~keep).cumsum(2, dtype=torch.int8) <= spare)).unbind(2)
    early = (~first).to(torch.uint8) + (~first & ~second)
    late = 1 + (third | fourth).to(torch.uint8) + fourth
    values = bits.gather(2, torch.stack([early, late], 2).long()).flatten(1)[:, : kept_values(k)]
    nibbles = early | late << 2
    return values.contiguous().view(weight.dtype), nibbles[:, ::2] | nibbles[:, 1::2] << 4


def decompress(values: torch.Tensor, positions: torch.Tensor, k: int) -> torch.Tensor:
    """The inverse of `compress`, with +0 in the places that were not kept."""
    pairs = values[:, : kept_values(k)].view(_BITS[values.element_size()]).unflatten(1, (-1, 2))
    nibbles = torch.stack([positions & 15, positions >> 4], 2).flatten(1)[:, : pairs.shape[1], None]
    places = torch.arange(4, dtype=torch.uint8, device=values.device)
    late = torch.where(nibbles >> 2 == places, pairs[..., 1:], 0)
    return torch.where(nibbles & 3 == places, pairs[..., :1], late).flatten(1)[:, :k].view(values.dtype)


def to_metadata(positions: torch.Tensor, element_bytes: int) -> torch.Tensor:
    """Positions as CUTLASS's `Sm90GemmSparseConfig` lays them out, which depends on whether values are 8 or 16 bits."""
    n, width = positions.shape
    depth, row_bytes = metadata_shape(n, 8 * width)
    padded = functional.pad(positions, (0, -width % METADATA_BYTES, 0, -n % ATOM_CHANNELS), value=_FIRST_TWO)
    if element_bytes == 1:
        return padded.view(-1, depth, METADATA_BYTES).transpose(0, 1).reshape(depth, row_bytes).contiguous()
    # From (warp, half of its rows, quad; atom, MMA, half of its depth, byte), so that a thread reads 16 bytes.
    return padded.view(-1, 2, 8, depth, 4, 2, 2).permute(3, 0, 5, 2, 4, 1, 6).reshape(depth, row_bytes)


def to_positions(metadata: torch.Tensor, element_bytes: int, n: int, k: int) -> torch.Tensor:
    """The inverse of `to_metadata`."""
    depth = metadata.shape[0]
    if element_bytes == 1:
        by_channel = torch.unflatten(metadata, 1, (-1, METADATA_BYTES)).transpose(0, 1)
    else:
        by_channel = torch.unflatten(metadata, 1, (-1, 2, 8, 4, 2, 2)).permute(1, 5, 3, 0, 4, 2, 6)
    return by_channel.reshape(metadata.shape[1] // METADATA_BYTES, depth * METADATA_BYTES)[:n, : (k + 7) // 8]


def positions_in(spec: GemmSpec, metadata: torch.Tensor, n: int, k: int) -> torch.Tensor:
    if not spec.semi_structured:
        return to_positions(metadata, spec.operand_bytes, n, k)
    # From (depth; 32 channels, quad, MMA, half of its depth, half of its rows, byte).
    by_channel = torch.unflatten(metadata, 1, (-1, 8, 2, 2, 2, 2)).permute(1, 3, 5, 2, 0, 4, 6)
    return by_channel.reshape(metadata.shape[1] // 4, -1)[:n, : (k + 7) // 8]


def to_dense(k: int, b: torch.Tensor, metadata: torch.Tensor) -> torch.Tensor:
    """The [K, N] matrix that a kernel's operands stand for."""
    return decompress(b.t(), to_positions(metadata, b.element_size(), b.shape[1], k), k).t()


def groups_of_four(x: torch.Tensor) -> torch.Tensor:
    """`x` as [N, groups, 4], padded so that its positions fill whole bytes."""
    return torch.unflatten(functional.pad(x, (0, -x.shape[1] % 8)), 1, (-1, 4))
