"""The specs of torch's GEMMs. Traced tensors and lowered buffers are both read as `Matrix`, and judged alike."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import precision, site
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import Strided, dense_spec, dtype_of, layout_of
from cutlass_backend.spec import Broadcast, DType, Epilogue, GemmSpec, Layout, Problem, SpecialType, WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_SHALLOWEST = 8
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_E5M2_OPERAND = {(_E4M3, _E4M3): None, (_E5M2, _E4M3): "a", (_E4M3, _E5M2): "b"}


class Matrix(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    size: Sequence[int]  # at the hints
    broadcast: Broadcast
    locate: Callable[[], Strided]  # may fix a layout that was free, so it is asked last


def problem_of(a: Matrix, b: Matrix) -> Problem:
    *batch, m, k = a.size
    return Problem(m, b.size[-1], k, *batch)


def product(
    a: Matrix, b: Matrix, bias: Matrix | None = None, *, out_dtype: torch.dtype, alpha: Any = 1, beta: Any = 1
) -> GemmSpec:
    """Of mm, addmm, bmm, baddbmm or _int_mm. Like all here, it raises UnsupportedError with the reason."""
    gpu_of(a.device)
    if any(x.dtype != a.dtype for x in (b, bias) if x):
        raise UnsupportedError("the operands differ in dtype")
    if (a.dtype, out_dtype) == (torch.int8, torch.int32):
        return _placed(GemmSpec(DType.FP32, operands=WeightType.INT8, out_dtype=SpecialType.INT32), a, b)
    dtype = dtype_of(a.dtype)
    precision.check_matmul(a.dtype)
    is_batched = len(a.size) == 3
    # Rotary embeddings multiply positions by frequencies so. TF32 would round the positions, and gain no time.
    if a.size[-1] < _SHALLOWEST and (is_batched or dtype is DType.FP32):
        raise UnsupportedError(f"K is under {_SHALLOWEST}, so tensor cores gain nothing")
    epilogue = addmm_epilogue(bias and _input(0, bias), alpha=alpha, beta=beta)
    spec = GemmSpec(
        dtype, epilogue=epilogue, tf32=dtype is DType.FP32, out_dtype=dtype_of(out_dtype), batched=is_batched
    )
    return _placed(spec, a, b)


def scaled_product(
    a: Matrix, b: Matrix, *inputs: Matrix, out_dtype: torch.dtype, use_fast_accum: bool = False
) -> GemmSpec:
    """Of _scaled_mm, whose inputs are two scales and perhaps a bias."""
    if (a.dtype, b.dtype) not in _E5M2_OPERAND:
        raise UnsupportedError(f"there are no kernels for {a.dtype} times {b.dtype}")
    if out_dtype.itemsize == 1:
        raise UnsupportedError(f"the result is {out_dtype}; ours are bf16, fp16 or fp32")
    m, n, _, _ = problem_of(a, b)
    a_scales, b_scales, *bias = inputs
    for scales, by_row in [(a_scales, [m, 1]), (b_scales, [1, n])]:
        if scales.dtype != torch.float32 or not (prod(scales.size) == 1 or list(scales.size) == by_row):
            raise UnsupportedError("it has block scales; ours are fp32, for the whole tensor or for each row")
    if any(list(x.size) not in ([n], [1, n]) for x in bias):
        raise UnsupportedError("the bias is not a row")
    spec = GemmSpec(
        dtype_of(out_dtype),
        epilogue=scaled_epilogue(a.device, *inputs),
        operands=WeightType.FP8,
        e5m2=_E5M2_OPERAND[a.dtype, b.dtype],
        fast_accumulation=use_fast_accum,
    )
    return _placed(spec, a, b)


def addmm_epilogue(bias: Epilogue | None = None, *, alpha: Any = 1, beta: Any = 1) -> Epilogue:
    if alpha == 0:
        raise UnsupportedError("alpha is zero, so there is no product to compute")
    try:
        product: Epilogue = Epilogue.acc() * alpha
        if bias is None or beta == 0:  # as in eager, NaNs in the bias then do not reach the result
            return product
        addend: Epilogue = bias * beta
        return product + addend
    except SpecError as error:
        raise UnsupportedError(f"alpha and beta must be finite constants: {error}") from None


def scaled_epilogue(device: torch.device, *inputs: Matrix) -> Epilogue:
    if any(x.device != device for x in inputs):
        raise UnsupportedError("the scales or the bias are on another device")
    a_scales, b_scales, *bias = (_input(index, x) for index, x in enumerate(inputs))
    scaled: Epilogue = Epilogue.acc() * a_scales * b_scales
    return sum(bias, start=scaled)


def _input(index: int, x: Matrix) -> Epilogue:
    return Epilogue.input(index, x.broadcast, dtype_of(x.dtype))


def _placed(spec: GemmSpec, a: Matrix, b: Matrix) -> GemmSpec:
    """With the layouts in which it can read the operands where they are."""
    gpu, problem = gpu_of(a.device), problem_of(a, b)
    registry.serving(spec, problem, gpu.arch)
    left, right = _one_matrix("a", a), _one_matrix("b", b)
    if spec.operand_bytes == 2:
        plain = dense_spec(spec.dtype, left, right, gpu.arch, Epilogue.acc())
        spec = spec.replace(a_layout=plain.a_layout, b_layout=plain.b_layout, alignment=plain.alignment)
    else:
        a_layout = layout_of("a", *left, Layout.ROW, spec.operand_bytes)
        spec = spec.replace(a_layout=a_layout, b_layout=layout_of("b", *right, Layout.COLUMN, spec.operand_bytes))
    site.check_served(spec, problem, gpu)
    return spec


def _one_matrix(name: str, x: Matrix) -> Strided:
    size, stride, offset = x.locate()
    if len(size) == 3 and size[0] > 1 and stride[0] * x.dtype.itemsize % ALIGNMENT_BYTES:
        raise UnsupportedError(f"the matrices of {name} are {stride[0]} elements apart, not a multiple of 16 bytes")
    return Strided(size[-2:], stride[-2:], offset)
