"""What the arguments of `mixed_mm`, `sparse_mm` and `scaled_mm` must be, and which format they spell."""

import torch

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.runtime.operands import dtype_of, weight_type_of
from cutlass_backend.spec import WeightFormat, Zeros
from cutlass_backend.spec.formats import kept_values, metadata_shape

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def weight_format(
    b_dtype: torch.dtype, scales_dtype: torch.dtype | None, has_points: bool, has_offsets: bool, group_size: int | None
) -> WeightFormat:
    """Raises SpecError."""
    if has_points and has_offsets:
        raise SpecError("a weight has zero points or offsets, not both")
    try:
        codes, scales = weight_type_of(b_dtype), None if scales_dtype is None else dtype_of(scales_dtype)
    except UnsupportedError:
        raise SpecError(
            "codes must be uint8 (packed int4), int8 or float8_e4m3fn, and scales bf16, fp16 or fp32; "
            f"got {b_dtype} and {scales_dtype}"
        ) from None
    zeros = Zeros.POINT if has_points else Zeros.OFFSET if has_offsets else Zeros.NONE
    return WeightFormat(codes, scale_dtype=scales, group_size=group_size, zeros=zeros)


def format_of(
    b: torch.Tensor,
    scales: torch.Tensor | None,
    points: torch.Tensor | None,
    offsets: torch.Tensor | None,
    group_size: int | None,
) -> WeightFormat:
    scales_dtype = None if scales is None else scales.dtype
    return weight_format(b.dtype, scales_dtype, points is not None, offsets is not None, group_size)


def check_operands(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: torch.Tensor | None,
    points: torch.Tensor | None,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_size: int | None,
) -> WeightFormat:
    """Raises SpecError. It reads no values, and sizes may be symbolic."""
    weights = format_of(b, scales, points, offsets, group_size)
    if a.dtype not in ACTIVATION_DTYPES:
        raise SpecError(f"the activations must be floating point, not {a.dtype}")
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] != weights.code_bytes(a.shape[1]):
        raise SpecError(f"cannot multiply {list(a.shape)} by {weights.dtype} codes of shape {list(b.shape)}")
    groups, n = weights.groups(a.shape[1]), b.shape[1]
    sides = {"scales": scales, "points": points, "offsets": offsets}
    for name, side in sides.items():
        if side is None or scales is None:
            continue
        if side.shape != (groups, n) and (group_size or side.shape != (n,)):
            raise SpecError(f"{name} must be [{groups}, {n}], not {list(side.shape)}")
        if side.dtype != scales.dtype:
            raise SpecError(f"{name} must be {scales.dtype}, as the scales are, not {side.dtype}")
    _check_bias_and_devices(a, n, bias, {"the weight": b, **sides})
    return weights


def check_sparse_operands(a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, bias: torch.Tensor | None) -> None:
    """Raises SpecError. It reads no values, and sizes may be symbolic."""
    if a.dtype not in ACTIVATION_DTYPES or b.dtype != a.dtype:
        raise SpecError(f"the activations and the values must have one floating dtype, not {a.dtype} and {b.dtype}")
    _check_two_of_four(a, b, metadata)
    _check_bias_and_devices(a, b.shape[1], bias, {"the weight": b, "the metadata": metadata})


def check_scaled_operands(
    a: torch.Tensor,
    b: torch.Tensor,
    metadata: torch.Tensor | None,
    a_scales: torch.Tensor,
    b_scales: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> None:
    """Raises SpecError. It reads no values, and sizes may be symbolic."""
    if a.dtype not in (torch.int8, torch.float8_e4m3fn) or b.dtype != a.dtype:
        raise SpecError(f"a and b must both be int8 or both be float8_e4m3fn, not {a.dtype} and {b.dtype}")
    if metadata is not None:
        _check_two_of_four(a, b, metadata)
    elif a.dim() != 2 or b.dim() != 2 or b.shape[0] != a.shape[1]:
        raise SpecError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    m, n = a.shape[0], b.shape[1]
    if a_scales.shape != (m, 1) or a_scales.dtype != torch.float32:
        raise SpecError(f"a_scales must be torch.float32 [{m}, 1], not {a_scales.dtype} {list(a_scales.shape)}")
    if b_scales.shape != (1, n) or b_scales.dtype not in ACTIVATION_DTYPES:
        raise SpecError(
            f"b_scales must be [1, {n}] and floating point, not {list(b_scales.shape)} and {b_scales.dtype}"
        )
    if out_dtype not in ACTIVATION_DTYPES:
        raise SpecError(f"out_dtype must be bfloat16, float16, float32 or float64, not {out_dtype}")
    others = {"the weight": b, "the metadata": metadata, "a_scales": a_scales, "b_scales": b_scales}
    _check_bias_and_devices(a, n, bias, others)


def _check_two_of_four(a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] != kept_values(a.shape[1]):
        raise SpecError(f"cannot multiply {list(a.shape)} by 2:4 values of shape {list(b.shape)}")
    shape = metadata_shape(b.shape[1], a.shape[1])
    if metadata.dtype != torch.uint8 or metadata.shape != shape:
        raise SpecError(f"the metadata must be torch.uint8 {list(shape)}, not {metadata.dtype} {list(metadata.shape)}")


def _check_bias_and_devices(
    a: torch.Tensor, n: int, bias: torch.Tensor | None, weight: dict[str, torch.Tensor | None]
) -> None:
    if bias is not None and (bias.shape != (n,) or bias.dtype not in ACTIVATION_DTYPES):
        raise SpecError(f"bias must be [{n}] and floating point, not {list(bias.shape)} and {bias.dtype}")
    for name, x in {**weight, "bias": bias}.items():
        if x is not None and x.device != a.device:
            raise SpecError(f"the activations are on {a.device}, but {name} is on {x.device}")
