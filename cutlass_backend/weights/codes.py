"""Checks codes that were quantised elsewhere, and lays them out for the kernels."""

import torch

from cutlass_backend.errors import WeightError, require_type
from cutlass_backend.ops import weight_format
from cutlass_backend.runtime.compressed import pack_int4
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec.formats import GROUP_SIZES
from cutlass_backend.weights.formats import Parts, Quantized, row_chunks, write_rows

_E4M3_NAN = 0x7F  # under either sign
SCALE_LIMIT = 2.0**42  # of integer codes; the bf16 kernels overflow above it, see templates/lean/weight_format.cuh


def pack_codes(
    codes: torch.Tensor, by_group: Parts, bits: int | None, group_size: int | None, order: torch.Tensor | None
) -> tuple[Parts, Quantized]:
    """`by_group` has "scales", and perhaps "points" or "offsets". No value changes. Raises WeightError."""
    for name, x in {"codes": codes, **by_group}.items():
        require_type(name, x, torch.Tensor)
    _check_codes(codes, bits)
    n, k = codes.shape
    if len(by_group) > (1 if codes.is_floating_point() else 2):
        raise WeightError("integer codes take zero points or offsets, not both, and fp8 codes take neither")
    by_group = {name: _checked_scales(name, x, n, k, group_size) for name, x in by_group.items()}
    if not codes.is_floating_point() and (largest := float(by_group["scales"].abs().max())) >= SCALE_LIMIT:
        raise WeightError(f"a scale is {largest:.3g}, but the kernels need those of integer codes to be below 2^42")
    if "points" in by_group:
        _check_points(by_group["points"], bits or 8)
    scale_dtype = _common_dtype(by_group)

    packing = Quantized(n, k, _kernel_group_size(group_size, k))
    stored_dtype = torch.uint8 if bits == 4 else codes.dtype
    weights = weight_format(stored_dtype, scale_dtype, "points" in by_group, "offsets" in by_group, packing.group_size)
    if group_size and packing.group_size:
        repeats = group_size // packing.group_size
        by_group = {name: x.repeat_interleave(repeats, 1)[:, : weights.groups(k)] for name, x in by_group.items()}
    parts = packing.allocate(weights, codes.device)
    for rows in row_chunks(n, k):
        stored = pack_int4(codes[rows]) if bits == 4 else codes[rows].detach()
        write_rows(parts, rows.start, stored, {name: x[rows] for name, x in by_group.items()})
    if order is not None and _is_shuffle(order, k):
        parts["order"] = order.to(codes.device, torch.int32, copy=True).contiguous()
    return parts, packing


def _check_codes(codes: torch.Tensor, bits: int | None) -> None:
    if codes.dim() != 2 or codes.numel() == 0:
        raise WeightError(f"codes must be [N, K] and not empty, but are {list(codes.shape)}")
    if codes.is_meta:
        raise WeightError("codes on the meta device have no values")
    if (codes.dtype, bits or 8) not in ((torch.int8, 4), (torch.int8, 8), (torch.float8_e4m3fn, 8)):
        raise WeightError(f"codes must be int8 of 4 or 8 bits, or float8_e4m3fn; got {codes.dtype} with bits={bits}")
    if bits == 4:
        low, high = int(codes.min()), int(codes.max())
        if low < -8 or high > 7:
            raise WeightError(f"4-bit codes must lie in [-8, 7], but span [{low}, {high}]")
    if codes.is_floating_point() and int((codes.view(torch.uint8) & _E4M3_NAN).max()) == _E4M3_NAN:
        raise WeightError("the fp8 codes are not finite: they hold NaN")


def _checked_scales(name: str, x: torch.Tensor, n: int, k: int, group_size: int | None) -> torch.Tensor:
    if group_size is not None and (type(group_size) is not int or (group_size <= 0 and group_size != -1)):
        raise WeightError(f"group_size must be a positive integer, or None or -1 for per channel, not {group_size!r}")
    groups = 1 if group_size in (None, -1) else -(-k // group_size)
    if x.shape != (n, groups) and (groups > 1 or x.shape != (n,)):
        raise WeightError(
            f"{name} must be [{n}, {groups}] for K = {k} and group_size={group_size}, not {list(x.shape)}"
        )
    if name != "points" and x.dtype not in TORCH_DTYPES.values():
        raise WeightError(f"{name} must be bf16, fp16 or fp32, not {x.dtype}")
    if not x.isfinite().all():
        raise WeightError(f"the {name} are not finite")
    return x.detach().reshape(n, groups)


def _check_points(points: torch.Tensor, bits: int) -> None:
    limit = 2 ** (bits - 1)
    values = points.double()
    if not torch.equal(values, values.round().clamp(-limit, limit)):
        span = f"[{float(values.min()):g}, {float(values.max()):g}]"
        raise WeightError(f"zero points must be whole numbers in [{-limit}, {limit}], but span {span}")


def _common_dtype(by_group: Parts) -> torch.dtype:
    """A dtype that holds scales and zeros exactly. Zero points fit in any."""
    return torch.promote_types(by_group["scales"].dtype, by_group.get("offsets", by_group["scales"]).dtype)


def _kernel_group_size(group_size: int | None, k: int) -> int | None:
    """A larger group than the kernels take is stored as several with the same scale."""
    if group_size is None or group_size == -1 or group_size >= k:
        return None
    if sizes := [size for size in GROUP_SIZES if group_size % size == 0]:
        return max(sizes)
    raise WeightError(f"groups of {group_size} are not supported; the size must be a multiple of 32, or all of K")


def _is_shuffle(order: torch.Tensor, k: int) -> bool:
    """False for the identity. Raises WeightError unless it is a permutation."""
    require_type("order", order, torch.Tensor)
    identity = torch.arange(k, device=order.device)
    if order.is_floating_point() or order.shape != (k,) or not torch.equal(order.long().sort().values, identity):
        raise WeightError(f"order must hold each integer from 0 to {k - 1} once")
    return not torch.equal(order.long(), identity)
