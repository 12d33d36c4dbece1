"""How quantised and 2:4 weights are stored, and what their values mean."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass_backend.errors import SpecError
from cutlass_backend.spec.tags import DType, WeightType, Zeros, quoted

GROUP_SIZES = (32, 64, 128)
INT4_GROUP_SIZE = 128  # unless the user asks for another
SCALE_BLOCK = 128  # block-scaled FP8 has a scale for this much of K, in one token or in as many channels
INT4_CHUNK = 32  # values along K that share 16 bytes
ATOM_CHANNELS, ATOM_DEPTH = 64, 128  # metadata comes in atoms that cover this much of N and K
METADATA_BYTES = 16  # of one channel in one atom
SEMI_STRUCTURED_CHANNELS, SEMI_STRUCTURED_DEPTH = 32, 32  # the same for CUTLASS 2.x


@dataclass(frozen=True, init=False)
class WeightFormat:
    """`b[K, N]` holds codes `q`, which stand for `q * scale`, `(q - point) * scale` or `q * scale + offset`.

    After `b` come the scales, unless `scale_dtype` is None, and then the zeros, which are typed and laid out as
    the scales are. Both are [ceil(K / group_size), N], or [1, N] without a `group_size`.
    """

    dtype: WeightType
    scale_dtype: DType | None
    group_size: int | None
    zeros: Zeros

    def __init__(
        self,
        dtype: WeightType | str,
        *,
        scale_dtype: DType | str | None = None,
        group_size: int | None = None,
        zeros: Zeros | str = Zeros.NONE,
    ) -> None:
        scales = None if scale_dtype is None else DType(scale_dtype)
        vars(self).update(dtype=WeightType(dtype), scale_dtype=scales, group_size=group_size, zeros=Zeros(zeros))
        if group_size is not None and (type(group_size) is not int or group_size not in GROUP_SIZES):
            raise SpecError(f"group_size must be 32, 64, 128 or None, not {quoted(group_size)}")
        if scales is None and (group_size or self.zeros is not Zeros.NONE):
            raise SpecError("groups and zeros need scales, so give a scale_dtype")
        if self.dtype is WeightType.FP8 and self.zeros is not Zeros.NONE:
            raise SpecError("fp8 weights have no zeros")

    def __str__(self) -> str:
        granularity = f"g{self.group_size}" if self.group_size else "ch"
        scales = [f"{granularity}{self.scale_dtype}"] if self.scale_dtype else []
        return "_".join([self.dtype, *scales, *([] if self.zeros is Zeros.NONE else [self.zeros])])

    @property
    def bits(self) -> int:
        return 4 if self.dtype is WeightType.INT4 else 8

    @property
    def extra_tensors(self) -> int:
        """How many of scales and zeros it has."""
        return (self.scale_dtype is not None) + (self.zeros is not Zeros.NONE)

    def groups(self, k: int) -> int:
        return -(-k // self.group_size) if self.group_size else 1

    def code_bytes(self, k: int) -> int:
        """The bytes of `b` that hold one channel, which is its extent along K."""
        return -(-k // INT4_CHUNK) * INT4_CHUNK // 2 if self.dtype is WeightType.INT4 else k

    def scale_bytes(self, k: int) -> int:
        """The bytes of one channel's scales and zeros."""
        return self.extra_tensors * self.groups(k) * self.scale_dtype.bytes if self.scale_dtype else 0


def usual_format(codes: WeightType, scale_dtype: DType) -> WeightFormat:
    """The default format for a weight type, in `quantize_` and on the command line."""
    if codes is WeightType.INT4:
        return WeightFormat(codes, scale_dtype=scale_dtype, group_size=INT4_GROUP_SIZE, zeros=Zeros.POINT)
    return WeightFormat(codes, scale_dtype=scale_dtype)


def kept_values(k: int) -> int:
    """How many values a 2:4 channel keeps: two of every four, and two of a last group that K cuts short."""
    return (k + 3) // 4 * 2


def metadata_shape(n: int, k: int) -> tuple[int, int]:
    """The shape in bytes of sm90 metadata. A row holds the atoms of all channels at one depth."""
    return (k + ATOM_DEPTH - 1) // ATOM_DEPTH, (n + ATOM_CHANNELS - 1) // ATOM_CHANNELS * ATOM_CHANNELS * METADATA_BYTES


def semi_structured_shape(n: int, k: int) -> tuple[int, int]:
    """The shape in bytes of CUTLASS 2.x's metadata. torch holds the same memory as int16 [N, K / 16]."""
    return -(-k // SEMI_STRUCTURED_DEPTH), -(-n // SEMI_STRUCTURED_CHANNELS) * SEMI_STRUCTURED_CHANNELS * 4
