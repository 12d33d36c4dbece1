"""A spec computed by ATen, as eager code would: the peer in a race, and the way out when we cannot run."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from cutlass_backend.runtime import aten_8bit, evaluation
from cutlass_backend.runtime.addmm import Addmm, as_addmm
from cutlass_backend.runtime.parts import Part, parts_of
from cutlass_backend.spec import Accumulator, Broadcast, GemmSpec, Input, SpecialType, WeightType

_SPARSE_ROW_UNIT = 8  # torch's sparse kernel stores this many of M at a time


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
            sums.copy_(aten_8bit.int_mm(x, y, sums))  # which costs nothing if they are there already
        return True
    if aten_8bit.takes_fp8(spec, a, b):
        return aten_8bit.try_scaled_mm(spec, a, b, inputs, out)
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
        return aten_8bit.int_mm(a, b).float()
    if aten_8bit.takes_fp8(spec, a, b):
        return aten_8bit.fp8_mm(spec, a, b)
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
