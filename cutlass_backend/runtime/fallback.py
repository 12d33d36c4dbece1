"""A spec computed by ATen. It runs whatever our kernels cannot, and is their baseline in autotuning.

AOTInductor traces `compute`, so nothing on its path may depend on M, or on the address of a fake tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional

from cutlass_backend.runtime import evaluation, grouped
from cutlass_backend.runtime.operands import torch_dtype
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
from cutlass_backend.spec.tensors import Part, parts_of, prologue_operands_in

_SPARSE_ROW_UNIT = 8  # torch's sparse kernel stores this many rows of the result at a time
_FEWEST_INT8_ROWS = 32  # `_int_mm` refuses a small M


def run(spec: GemmSpec, a: Tensor, *after_a: Tensor, out: Tensor) -> None:
    """Takes the same tensors as a kernel, and like one writes to `out` with no further copy where it can."""
    a = _after_prologue(spec, a, after_a)
    for part in parts_of(spec, after_a, out.shape[-1]):
        own = out[..., part.columns] if spec.parts else out
        if (result := _compute(spec, a, part, out.dtype, own)) is not own:
            own.copy_(result)


def compute(spec: GemmSpec, a: Tensor, *after_a: Tensor, dtype: torch.dtype) -> Tensor:
    """The result of a spec without `parts`, as a new tensor. Any tensor that the spec has in fp32 may be in fp64."""
    (part,) = parts_of(spec, after_a, after_a[0].shape[-1])
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        return _compute(spec, _after_prologue(spec, a, after_a), part, dtype, None).to(dtype).contiguous()


def _after_prologue(spec: GemmSpec, a: Tensor, after_a: Sequence[Tensor]) -> Tensor:
    if not spec.prologue:
        return a
    rows, total = evaluation.prologue_result(spec, a, prologue_operands_in(spec, after_a), torch.float32)
    if total is not None:
        after_a[-1].copy_(total)
    return rows


def describe(spec: GemmSpec) -> str:
    """What the fallback costs a compressed GEMM, in the words of a warning."""
    if spec.has_offsets and not (spec.operands or spec.weights):
        return "the rows of each group are gathered"
    if spec.operands:
        return "8-bit activations and weights are widened"
    return "a 2:4 weight is made dense" if spec.sparse else "a quantised weight is dequantised"


class Addmm(NamedTuple):
    """An epilogue of the form `alpha * accumulator + beta * addend`, which ATen computes in one op."""

    alpha: float
    addend: Input | None = None
    beta: float = 0

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        if self.addend is None or bias is None:
            bias = a.new_zeros(1)
        elif bias.dim() == 2 and (self.addend.broadcast is Broadcast.ROW or bias.shape[0] == 1):
            bias = bias[0]  # cuBLASLt fuses only a 1-D bias
        return (torch.baddbmm if a.dim() == 3 else torch.addmm)(bias, a, b, alpha=self.alpha, beta=self.beta, out=out)


def as_addmm(epilogue: Epilogue) -> Addmm | None:
    """None if a factor is zero too, since ATen would then drop that term's NaNs."""

    def unscaled(node: Epilogue) -> tuple[Epilogue, float]:
        match node:
            case Call("mul", (operand, Constant(factor))):
                return operand, factor
        return node, 1

    terms = epilogue.operands if isinstance(epilogue, Call) and epilogue.function == "add" else (epilogue,)
    match [unscaled(term) for term in terms]:
        case [(Accumulator(0), alpha)] if alpha:
            return Addmm(alpha)
        case [(Accumulator(0), alpha), (Input() as addend, beta)] if alpha and beta and not addend.broadcast.is_partial:
            return Addmm(alpha, addend, beta)
    return None


def has_sparse_kernel(device: torch.device) -> bool:
    """Torch refuses to run its kernel for CUTLASS's 2:4 layout on any GPU but sm8x."""
    return torch.cuda.get_device_capability(device)[0] == 8


def sparse_mm(spec: GemmSpec, a: Tensor, b: Tensor, metadata: Tensor, *inputs: Tensor) -> Tensor:
    """A `semi_structured` spec on torch's own kernel, whose result is column-major."""
    m, n = a.shape[0], b.shape[1]
    padded = functional.pad(a, (0, 0, 0, -m % _SPARSE_ROW_UNIT)) if m % _SPARSE_ROW_UNIT else a
    operands = b.t(), metadata.view(torch.int16).view(n, -1), padded.t()
    match as_addmm(spec.epilogue):
        case Addmm(alpha, addend, beta) if addend == Input(0, Broadcast.ROW, spec.dtype):
            return torch._sparse_semi_structured_addmm(inputs[0].reshape(n), *operands, alpha=alpha, beta=beta).t()[:m]
    return evaluation.evaluate(spec.epilogue, torch._sparse_semi_structured_mm(*operands).t()[:m], inputs)


def _compute(spec: GemmSpec, a: Tensor, part: Part[Tensor], dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """Returns `out` if one ATen op could write to it, and otherwise a tensor that is yet to be rounded to `dtype`."""
    if spec.has_offsets:
        result = None if out is None and spec.grouped else grouped.as_one_op(spec, a, part)
        return grouped.compute(spec, a, part, torch.promote_types(dtype, torch.float32)) if result is None else result
    if part.a_scales is not None:
        wide = torch.promote_types(dtype, torch.float32)
        a = evaluation.block_scaled(a, part.a_scales, 1, wide)
        products = [a @ evaluation.dense_weight(spec, a.shape[1], *weight, dtype=wide) for weight in part.weights]
        return evaluation.evaluate(spec.epilogue, products, [*part.inputs, *part.stores])
    if spec.semi_structured and has_sparse_kernel(a.device):
        return sparse_mm(spec, a, *part.weights[0], *part.inputs, *part.stores)
    if spec.operands is WeightType.FP8 and not _has_fp8_kernel(a):
        a = a.half() if a.is_cuda else a.float()  # both FP8 types are exact in fp16
    b_dtype = torch_dtype(spec.b.dtype) if a.element_size() == 1 else a.dtype
    weights = [evaluation.dense_weight(spec, a.shape[-1], *weight, dtype=b_dtype) for weight in part.weights]
    if spec.batched and out is not None:
        a, weights = a.expand(len(out), -1, -1), [b.expand(len(out), -1, -1) for b in weights]
    if not spec.gated and (result := _as_one_op(spec, a, weights[0], part.inputs, dtype, out)) is not None:
        return result
    wide = torch.promote_types(dtype, torch.float32)
    accumulators = [_accumulate(spec, a, b).to(wide) for b in weights]
    return evaluation.evaluate(spec.epilogue, accumulators, [*part.inputs, *part.stores])


def _as_one_op(
    spec: GemmSpec, a: Tensor, b: Tensor, inputs: Sequence[Tensor], dtype: torch.dtype, out: Tensor | None
) -> Tensor | None:
    if spec.out_dtype is SpecialType.INT32:
        return _int_mm(a, b, out)
    if _takes_fp8(spec, a, b):
        return None if out is None else _scaled_mm(spec, a, b, inputs, out)
    if a.dtype != dtype:
        return None
    if spec.epilogue == Accumulator():
        return (torch.bmm if spec.batched else torch.mm)(a, b, out=out)
    if (addmm := as_addmm(spec.epilogue)) and addmm.addend and inputs[0].dtype == dtype:
        return addmm(a, b, inputs[0], out)
    return None


def _accumulate(spec: GemmSpec, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, exactly for int8, and otherwise in fp32 or better."""
    if spec.operands is WeightType.INT8:
        return _int_mm(a, b) if a.is_cuda else a.double() @ b.double()  # `_int_mm` is a plain loop on many CPUs
    if _takes_fp8(spec, a, b):
        one = a.new_ones((), dtype=torch.float32)
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=spec.fast_accumulation)
    if a.element_size() >= 4:
        return a @ b
    if not a.is_cuda:
        return a.float() @ b.float()
    if spec.operands:
        a, b = a.half(), b.half()
    return (torch.bmm if spec.batched else torch.mm)(a, b, out_dtype=torch.float32)


def _int_mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """The exact product of int8 matrices, in int32. cuBLAS takes only some sizes and layouts, so others are padded."""
    if not b.numel():
        return a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=torch.int32)
    if a.dim() == 3:
        return torch.stack([_int_mm(x, y) for x, y in zip(a, b, strict=True)])
    m, (k, n) = a.shape[0], b.shape
    if _suits_cublas(a) and _suits_cublas(b.t()) and m >= _FEWEST_INT8_ROWS and n % ALIGNMENT_BYTES == 0:
        return torch._int_mm(a, b, out=out if out is not None and _is_packed(out) else None)
    left = functional.pad(a, (0, -k % ALIGNMENT_BYTES, 0, _FEWEST_INT8_ROWS)).contiguous()
    if n % ALIGNMENT_BYTES or not _suits_cublas(b.t()):
        b = functional.pad(b.t(), (0, -k % ALIGNMENT_BYTES, 0, -n % ALIGNMENT_BYTES)).contiguous().t()
    return torch._int_mm(left, b)[:m, :n]


def _has_fp8_kernel(a: Tensor) -> bool:
    return a.dim() == 2 and _suits_cublas(a) and (not a.is_cuda or torch.cuda.get_device_capability(a.device) >= (8, 9))


def _takes_fp8(spec: GemmSpec, a: Tensor, b: Tensor) -> bool:
    """Whether `_scaled_mm` can multiply these."""
    is_fp8 = spec.operands is WeightType.FP8 and a.element_size() == 1
    return is_fp8 and b.shape[1] % ALIGNMENT_BYTES == 0 and _suits_cublas(b.t())


def _scaled_mm(spec: GemmSpec, a: Tensor, b: Tensor, inputs: Sequence[Tensor], out: Tensor) -> Tensor | None:
    """Runs the whole spec, if its epilogue is one that `_scaled_mm` has."""
    product, bias = spec.epilogue, None
    match spec.epilogue:
        case Call("add", (scaled, Input(index, Broadcast.ROW, dtype))) if dtype is spec.dtype is not DType.FP32:
            product, bias = scaled, inputs[index]
    factors = _factors(product)
    scales = sorted((x for x in factors if isinstance(x, Input) and x.dtype is DType.FP32), key=lambda x: x.broadcast)
    if len(factors) != 3 or len(scales) != 2 or Accumulator() not in factors or not _is_packed(out):
        return None
    (m, n), broadcasts = out.shape, [x.broadcast for x in scales]
    if broadcasts == [Broadcast.SCALAR] * 2:
        shapes = [(1, 1), (1, 1)]
    elif broadcasts == [Broadcast.COLUMN, Broadcast.ROW] and spec.dtype is DType.BF16 and not spec.e5m2 and a.is_cuda:
        shapes = [(m, 1), (1, n)]
    else:
        return None

    def vector(x: Tensor, shape: tuple[int, int]) -> Tensor:
        values = x.expand_as(out)[: shape[0], : shape[1]].flatten()
        return (values if _is_packed(values) else values.clone(memory_format=torch.contiguous_format)).view(shape)

    a_scale, b_scale = (vector(inputs[x.index], shape) for x, shape in zip(scales, shapes, strict=True))
    bias = None if bias is None else vector(bias, (1, n))[0]
    torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=out.dtype, use_fast_accum=spec.fast_accumulation, out=out)
    return out


def _factors(node: Epilogue) -> list[Epilogue]:
    match node:
        case Call("mul", (left, right)):
            return _factors(left) + _factors(right)
    return [node]


def _is_packed(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % ALIGNMENT_BYTES == 0


def _suits_cublas(x: Tensor) -> bool:
    """Whether each row of an 8-bit matrix is contiguous, aligned, and a whole number of 16-byte vectors."""
    if is_fake(x) or x.is_meta or not x.numel():
        return False
    (pitch, step), width = x.stride(), x.shape[1]
    return step == 1 and pitch >= width and not any(each % ALIGNMENT_BYTES for each in (width, pitch, x.data_ptr()))
