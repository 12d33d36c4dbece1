"""A spec computed by ATen. It runs whatever our kernels cannot, and is their baseline in autotuning."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from cutlass_backend.runtime import evaluation
from cutlass_backend.spec import (
    Accumulator,
    Broadcast,
    Call,
    Constant,
    DType,
    Epilogue,
    GemmSpec,
    Input,
    SpecialType,
    WeightType,
)
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.spec.tensors import Part, parts_of

_SPARSE_ROW_UNIT = 8  # torch's sparse kernel stores this many of M at a time
_FEWEST_INT8_ROWS = 32


class Addmm(NamedTuple):
    alpha: float
    addend: Input | None = None
    beta: float = 0

    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, **out: torch.Tensor
    ) -> torch.Tensor:
        if self.addend is None or bias is None:
            bias = a.new_zeros(1)
        elif bias.dim() == 2 and (self.addend.broadcast is Broadcast.ROW or bias.shape[0] == 1):
            bias = bias[0]  # only a 1-D bias is fused into the GEMM
        return (torch.baddbmm if a.dim() == 3 else torch.addmm)(bias, a, b, alpha=self.alpha, beta=self.beta, **out)


def as_addmm(epilogue: Epilogue) -> Addmm | None:
    """None for a factor of zero too, which ATen would take to mean that NaN does not count."""
    terms = epilogue.operands if isinstance(epilogue, Call) and epilogue.function == "add" else (epilogue,)
    match [_unscale(term) for term in terms]:
        case [(Accumulator(0), alpha)] if alpha:
            return Addmm(alpha)
        case [(Accumulator(0), alpha), (Input() as addend, beta)] if alpha and beta:
            return Addmm(alpha, addend, beta)
    return None


def _unscale(node: Epilogue) -> tuple[Epilogue, float]:
    match node:
        case Call("mul", (operand, Constant(factor))):
            return operand, factor
    return node, 1


def run(spec: GemmSpec, a: torch.Tensor, *after_a: torch.Tensor, out: torch.Tensor) -> None:
    for part in parts_of(spec, after_a, out.shape[-1]):
        _run_part(spec, a, part, out[..., part.columns] if spec.parts else out)


def _run_part(spec: GemmSpec, a: torch.Tensor, part: Part[torch.Tensor], out: torch.Tensor) -> None:
    if spec.semi_structured and has_sparse_kernel(a.device):
        out.copy_(sparse_mm(spec, a, *part.weights[0], *part.inputs, *part.stores))
        return
    weights = [evaluation.dense_weight(spec, a.shape[-1], *weight, dtype=_b_dtype(spec, a)) for weight in part.weights]
    if spec.batched:
        a, weights = a.expand(len(out), -1, -1), [b.expand(len(out), -1, -1) for b in weights]
    if spec.gated or not _run_as_one_op(spec, a, weights[0], part.inputs, out):
        sums = [_sums(spec, a, b) for b in weights]
        out.copy_(evaluation.evaluate(spec.epilogue, sums, [*part.inputs, *part.stores]))


def _b_dtype(spec: GemmSpec, a: torch.Tensor) -> torch.dtype:
    return {"a": torch.float8_e4m3fn, "b": torch.float8_e5m2, None: a.dtype}[spec.e5m2]


def _run_as_one_op(
    spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, inputs: Sequence[torch.Tensor], out: torch.Tensor
) -> bool:
    if spec.out_dtype is SpecialType.INT32:
        for x, y, sums in zip(a, b, out, strict=True) if spec.batched else [(a, b, out)]:
            sums.copy_(int_mm(x, y, sums))  # which costs nothing if they are there already
        return True
    if takes_fp8(spec, a, b):
        return try_scaled_mm(spec, a, b, inputs, out)
    if a.dtype != out.dtype or _would_lose_precision(spec, a):
        return False
    if spec.epilogue == Accumulator():
        (torch.bmm if spec.batched else torch.mm)(a, b, out=out)
        return True
    if (addmm := as_addmm(spec.epilogue)) and addmm.addend and addmm.addend.dtype is spec.dtype:
        addmm(a, b, inputs[0], out=out)
        return True
    return False


def _sums(spec: GemmSpec, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, in fp32."""
    if spec.operands is WeightType.INT8 and not spec.batched:
        return int_mm(a, b).float()
    if takes_fp8(spec, a, b):
        return fp8_mm(spec, a, b)
    if _would_lose_precision(spec, a):
        return (a.double() @ b.double()).float()
    if a.dtype == torch.float32 or not a.is_cuda:
        return a.float() @ b.float()
    if spec.operands:  # they widen exactly
        a, b = a.bfloat16(), b.bfloat16()
    return (torch.bmm if spec.batched else torch.mm)(a, b, out_dtype=torch.float32)


def _would_lose_precision(spec: GemmSpec, a: torch.Tensor) -> bool:
    """Torch's switch for TF32 is shared by all threads, so it is only read. Where it is off, we get full fp32."""
    return a.dtype == torch.float32 and not spec.tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def has_sparse_kernel(device: torch.device) -> bool:
    """Torch refuses to run its kernel for CUTLASS's 2:4 layout on any GPU but these."""
    return torch.cuda.get_device_capability(device)[0] == 8


def sparse_mm(
    spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, metadata: torch.Tensor, *inputs: torch.Tensor
) -> torch.Tensor:
    """A `semi_structured` spec on torch's own kernel, whose result is column-major."""
    m, n = a.shape[0], b.shape[1]
    padded = functional.pad(a, (0, 0, 0, -m % _SPARSE_ROW_UNIT)) if m % _SPARSE_ROW_UNIT else a
    operands = b.t(), metadata.view(torch.int16).view(n, -1), padded.t()
    match as_addmm(spec.epilogue):
        case Addmm(alpha, addend, beta) if addend == Input(0, Broadcast.ROW, spec.dtype):
            return torch._sparse_semi_structured_addmm(inputs[0].reshape(n), *operands, alpha=alpha, beta=beta).t()[:m]
    return evaluation.evaluate(spec.epilogue, torch._sparse_semi_structured_mm(*operands).t()[:m], inputs)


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
