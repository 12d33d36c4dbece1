"""Products of 8-bit operands on ATen's own kernels, which take only some sizes and layouts."""

from collections.abc import Sequence

import torch

from cutlass_backend.spec import Accumulator, Broadcast, Call, DType, Epilogue, GemmSpec, Input, WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_FEWEST_INT8_ROWS = 32


def int_mm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """The exact sums, in int32. They are in `out` only if it is what comes back."""
    m, n = a.shape[0], b.shape[1]
    if m >= _FEWEST_INT8_ROWS and _suits_cublas(a, b):
        return torch._int_mm(a, b, out=out) if out is not None and _is_packed(out) else torch._int_mm(a, b)
    return torch._int_mm(_padded(a, _FEWEST_INT8_ROWS), _padded(b.t(), ALIGNMENT_BYTES).t())[:m, :n]


def takes_fp8(spec: GemmSpec, a: torch.Tensor, b: torch.Tensor) -> bool:
    has_kernels = not a.is_cuda or torch.cuda.get_device_capability(a.device) >= (8, 9)
    return spec.operands is WeightType.FP8 and has_kernels and _suits_cublas(a, b)


def fp8_mm(spec: GemmSpec, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    one = a.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=spec.fast_accumulation)


def try_scaled_mm(
    spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, inputs: Sequence[torch.Tensor], out: torch.Tensor
) -> bool:
    """Runs the whole of a spec, if its epilogue is the one that `_scaled_mm` has."""
    product, bias = spec.epilogue, None
    match spec.epilogue:
        case Call("add", (scaled, Input(index, Broadcast.ROW, dtype))) if dtype is spec.dtype is not DType.FP32:
            product, bias = scaled, inputs[index]
    factors = _factors(product)
    scales = sorted((x for x in factors if isinstance(x, Input) and x.dtype is DType.FP32), key=lambda x: x.broadcast)
    if len(factors) != 3 or len(scales) != 2 or Accumulator() not in factors or not _is_packed(out):
        return False

    (m, n), broadcasts = out.shape, [x.broadcast for x in scales]
    if broadcasts == [Broadcast.SCALAR] * 2:
        shapes = [(1, 1), (1, 1)]
    elif broadcasts == [Broadcast.COLUMN, Broadcast.ROW] and spec.dtype is DType.BF16 and not spec.e5m2 and a.is_cuda:
        shapes = [(m, 1), (1, n)]
    else:
        return False
    a_scale, b_scale = (_vector(inputs[x.index], out, shape) for x, shape in zip(scales, shapes, strict=True))
    bias = None if bias is None else _vector(bias, out, (1, n))[0]
    torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=out.dtype, use_fast_accum=spec.fast_accumulation, out=out)
    return True


def _factors(node: Epilogue) -> list[Epilogue]:
    match node:
        case Call("mul", (left, right)):
            return _factors(left) + _factors(right)
    return [node]


def _vector(x: torch.Tensor, out: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    values = x.expand_as(out)[: shape[0], : shape[1]].flatten()
    return (values if _is_packed(values) else values.clone(memory_format=torch.contiguous_format)).view(shape)


def _is_packed(x: torch.Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % ALIGNMENT_BYTES == 0


def _suits_cublas(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.dim() != 2 or not a.numel() or not b.numel() or (a.stride(1), b.stride(0)) != (1, 1):
        return False
    pitches = a.stride(0), b.stride(1)
    is_aligned = not any(x % ALIGNMENT_BYTES for x in (*b.shape, *pitches, a.data_ptr(), b.data_ptr()))
    return is_aligned and min(pitches) >= a.shape[1]


def _padded(lines: torch.Tensor, unit: int) -> torch.Tensor:
    """With whole, aligned vectors in each line, and a multiple of `unit` lines."""
    count, width = lines.shape
    shape = max(count + -count % unit, unit), max(width + -width % ALIGNMENT_BYTES, ALIGNMENT_BYTES)
    if lines.shape == shape and _is_packed(lines):
        return lines
    padded = lines.new_zeros(shape)
    padded[:count, :width] = lines
    return padded
