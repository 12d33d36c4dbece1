"""Makes the spec of a torch GEMM from its operands, or raises UnsupportedError with the reason why we cannot run it.

Traced tensors and Inductor's buffers are both described as a `Matrix`, so the same rules apply before and during
lowering. Nothing here adds a guard.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.pool import ranges
from cutlass_backend.errors import SpecError, ToolchainError, UnsupportedError
from cutlass_backend.inductor import backend_list, graph_cache, precision
from cutlass_backend.inductor.views import hints
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import Strided, Strides, broadcast_of, dense_spec, dtype_of, layout_of
from cutlass_backend.spec import Broadcast, DType, Epilogue, GemmSpec, Gpu, Layout, Problem, SpecialType, WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, Kind
from cutlass_backend.spec.tensors import scale_blocks

_MIN_K = 8
OTHER_SCALES = "it has other block scales than fp32 ones for 1x128 values of a and 128x128 of b"
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_E5M2_OPERAND = {(_E4M3, _E4M3): None, (_E5M2, _E4M3): "a", (_E4M3, _E5M2): "b"}


class Matrix(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    size: Sequence[int]  # with each symbolic size replaced by its hint
    broadcast: Broadcast
    locate: Callable[[], Strided]  # this may freeze a flexible layout, so it is called last
    source: Any = None  # its FX node, or its index among the inputs of an autotune choice


def problem_of(a: Matrix, b: Matrix, offsets: Matrix | None = None, indices: Matrix | None = None) -> Problem:
    *batch, m, k = a.size
    return Problem(prod(indices.size) if indices else m, b.size[-1], k, *([prod(offsets.size)] if offsets else batch))


def mm_spec(
    a: Matrix, b: Matrix, bias: Matrix | None = None, *, out_dtype: torch.dtype, alpha: Any = 1, beta: Any = 1
) -> GemmSpec:
    """The spec of mm, addmm, bmm, baddbmm or _int_mm."""
    gpu_of(a.device)
    if any(x.dtype != a.dtype for x in (b, bias) if x):
        raise UnsupportedError("the operands differ in dtype")
    if (a.dtype, out_dtype) == (torch.int8, torch.int32):
        return _with_layouts(GemmSpec(DType.FP32, operands=WeightType.INT8, out_dtype=SpecialType.INT32), a, b)
    dtype = dtype_of(a.dtype)
    precision.check_matmul(a.dtype)
    is_batched = len(a.size) == 3
    # Rotary embeddings use such a GEMM for positions times frequencies. TF32 would round the positions, for no gain.
    if a.size[-1] < _MIN_K and (is_batched or dtype is DType.FP32):
        raise UnsupportedError(f"K is under {_MIN_K}, so tensor cores gain nothing")
    epilogue = addmm_epilogue(bias and epilogue_input(0, bias), alpha=alpha, beta=beta)
    spec = GemmSpec(
        dtype, epilogue=epilogue, tf32=dtype is DType.FP32, out_dtype=dtype_of(out_dtype), batched=is_batched
    )
    return _with_layouts(spec, a, b)


def grouped_mm_spec(a: Matrix, b: Matrix, offsets: Matrix, *, out_dtype: torch.dtype) -> GemmSpec:
    """The spec of _grouped_mm. Its offsets divide the rows of `a`, or K if `b` is one matrix."""
    check_activations(a)
    if b.dtype != a.dtype:
        raise UnsupportedError("the operands differ in dtype")
    if len(a.size) != 2:
        raise UnsupportedError("its offsets divide N; ours divide M or K")
    if (offsets.dtype, offsets.device) != (torch.int32, a.device):
        raise UnsupportedError("the offsets are not int32 on the same device")
    if offsets.size[0] > 1 and offsets.locate().stride[0] != 1:
        raise UnsupportedError("the offsets are not contiguous")
    spec = GemmSpec(dtype_of(a.dtype), out_dtype=dtype_of(out_dtype), grouped=len(b.size) == 3)
    if not spec.grouped:
        spec = spec.replace(grouped_k=True, a_layout=Layout.COLUMN, b_layout=Layout.ROW)
    a_layout = layout_of("a", *a.locate(), spec.a_layout)
    spec = spec.replace(a_layout=a_layout, b_layout=layout_of("b", *_one_matrix("b", b), spec.b_layout))
    check_supported(spec, problem_of(a, b, offsets), gpu_of(a.device))
    return spec


def scaled_mm_spec(
    a: Matrix, b: Matrix, *inputs: Matrix, out_dtype: torch.dtype, use_fast_accum: bool = False
) -> GemmSpec:
    """The spec of _scaled_mm, whose `inputs` are two scales and perhaps a bias."""
    if (a.dtype, b.dtype) not in _E5M2_OPERAND:
        raise UnsupportedError(f"there are no kernels for {a.dtype} times {b.dtype}")
    if out_dtype.itemsize == 1:
        raise UnsupportedError(f"the result is {out_dtype}; ours are bf16, fp16 or fp32")
    m, n, k, _ = problem_of(a, b)
    a_scales, b_scales, *bias = inputs
    if any(x.device != a.device for x in inputs):
        raise UnsupportedError("the scales or the bias are on another device")
    if any(list(x.size) not in ([n], [1, n]) for x in bias):
        raise UnsupportedError("the bias is not a row")
    if a_scales.dtype != torch.float32 or b_scales.dtype != torch.float32:
        raise UnsupportedError(OTHER_SCALES)
    sizes = [list(a_scales.size), list(b_scales.size)]
    if not all(prod(size) == 1 or size == by_row for size, by_row in zip(sizes, [[m, 1], [1, n]], strict=True)):
        if sizes != [[m, scale_blocks(k)], [scale_blocks(k), scale_blocks(n)]]:
            raise UnsupportedError(OTHER_SCALES)
        return _block_scaled_spec(a, b, *bias, out_dtype=out_dtype)
    spec = GemmSpec(
        dtype_of(out_dtype),
        epilogue=_scaled_epilogue(*inputs),
        operands=WeightType.FP8,
        e5m2=_E5M2_OPERAND[a.dtype, b.dtype],
        fast_accumulation=use_fast_accum,
    )
    return _with_layouts(spec, a, b)


def _block_scaled_spec(a: Matrix, b: Matrix, bias: Matrix | None = None, *, out_dtype: torch.dtype) -> GemmSpec:
    """There is no fast accumulation to ask for, since each block's sum is promoted to fp32 as it is scaled."""
    if _E5M2 in (a.dtype, b.dtype):
        raise UnsupportedError("with block scales, both operands must be e4m3")
    epilogue = addmm_epilogue(bias and epilogue_input(0, bias))
    spec = GemmSpec(dtype_of(out_dtype), epilogue=epilogue, operands=WeightType.FP8, block_scaled=True)
    return _with_layouts(spec, a, b)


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


def _scaled_epilogue(*inputs: Matrix) -> Epilogue:
    a_scales, b_scales, *bias = (epilogue_input(index, x) for index, x in enumerate(inputs))
    scaled: Epilogue = Epilogue.acc() * a_scales * b_scales
    return sum(bias, start=scaled)


def epilogue_input(index: int, x: Matrix) -> Epilogue:
    return Epilogue.input(index, x.broadcast, dtype_of(x.dtype))


def _with_layouts(spec: GemmSpec, a: Matrix, b: Matrix) -> GemmSpec:
    """Adds the layouts and the alignment with which a kernel can read the operands without a copy."""
    gpu, problem = gpu_of(a.device), problem_of(a, b)
    registry.serving(spec, problem, gpu.arch)
    left, right = _one_matrix("a", a), _one_matrix("b", b)
    if spec.operand_bytes == 2:
        plain = dense_spec(spec.dtype, left, right, gpu.arch, Epilogue.acc())
        spec = spec.replace(a_layout=plain.a_layout, b_layout=plain.b_layout, alignment=plain.alignment)
    else:
        a_layout = layout_of("a", *left, Layout.ROW, spec.operand_bytes)
        spec = spec.replace(a_layout=a_layout, b_layout=layout_of("b", *right, Layout.COLUMN, spec.operand_bytes))
    check_supported(spec, problem, gpu)
    return spec


def _one_matrix(name: str, x: Matrix) -> Strided:
    size, stride, offset = x.locate()
    if len(size) == 3 and size[0] > 1 and stride[0] * x.dtype.itemsize % ALIGNMENT_BYTES:
        raise UnsupportedError(f"the matrices of {name} are {stride[0]} elements apart, not a multiple of 16 bytes")
    return Strided(size[-2:], stride[-2:], offset)


def check_activations(a: torch.Tensor | Matrix) -> None:
    """Raises UnsupportedError unless these are 16-bit activations on a GPU that we support."""
    gpu_of(a.device)
    if dtype_of(a.dtype).bytes != 2:
        raise UnsupportedError(f"the activations are {a.dtype}; our kernels take bf16 or fp16")


def check_mm(a: torch.Tensor, b: torch.Tensor) -> None:
    """Raises UnsupportedError, with the reason, if lowering is going to decline `a @ b`."""
    mm_spec(matrix(a), matrix(b), out_dtype=a.dtype)


def supports_mm(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        check_mm(a, b)
    except UnsupportedError:
        return False
    return True


def matrix(x: torch.Tensor, source: Any = None) -> Matrix:
    # A symbol is neither 0 nor 1, whatever its hint.
    size, stride = ([each if isinstance(each, int) else None for each in xs] for xs in (x.shape, x.stride()))
    strided = Strided(hints(x.shape), hints(x.stride()), *hints([x.storage_offset()]))
    return Matrix(x.device, x.dtype, strided.size, broadcast_of(size, stride), lambda: strided, source)


def log_declined(op: str, operands: Sequence[torch.Tensor], reason: object) -> None:
    shapes = ", ".join("x".join(map(str, x.shape)) for x in operands)
    log.info(f"declined {op}({shapes}): {reason}")


def weight_layout(b: Matrix) -> Layout:
    """Raises UnsupportedError unless TMA can read the weight where it is."""
    return layout_of("b", *_one_matrix("b", b), Layout.COLUMN, b.dtype.itemsize)


def is_deterministic() -> bool:
    """Reads both switches. Torch's sets Inductor's too, but a compile's own options may reset that."""
    return bool(config.deterministic) or torch.are_deterministic_algorithms_enabled()


def symbolic_problems(spec: GemmSpec, problem: Problem, max_m: float) -> list[Problem]:
    """The problem at which each range of M is tuned. AOTInductor does not recompile for M = 1, so that is a range."""
    one_token = [problem._replace(m=1)] if V.aot_compilation and spec.kind is Kind.PLAIN else []
    return one_token + ranges(spec, problem, max_m)


def job_for(
    way: Way, spec: GemmSpec, problems: Sequence[Problem], with_aten: bool = False, strides: Strides = ()
) -> Job:
    """A tuner's job, in the modes of the compile that is under way."""
    return Job(way, spec, tuple(problems), with_aten, is_deterministic(), strides, backend_list.is_batch_invariant())


def check_supported(spec: GemmSpec, problem: Problem, gpu: Gpu) -> None:
    """Raises UnsupportedError unless a kernel can run this. If a missing compiler is why, the graph is not cached."""
    try:
        registry.check(spec, problem, gpu)
        if backend_list.is_batch_invariant():
            registry.batch_invariant_candidates(spec, problem, gpu)
        elif is_deterministic():
            registry.ranked_without_cache(spec, problem, gpu)
    except UnsupportedError as reason:
        if isinstance(reason.__cause__, ToolchainError):
            graph_cache.skip_this_graph()
        raise
