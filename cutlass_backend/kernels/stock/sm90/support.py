"""Which ops and sizes the kernels take. Each check raises UnsupportedError with the reason."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.stock.epilogue import check_scales
from cutlass_backend.spec import DType, GemmSpec, Problem, WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES


def check_spec(spec: GemmSpec) -> None:
    if spec.dtype not in (DType.BF16, DType.FP16):
        raise UnsupportedError(f"the output is {spec.dtype}; stock kernels for sm90 write bf16 or fp16")
    if spec.semi_structured:
        raise UnsupportedError("the metadata of torch's sparse tensors is laid out for sm80, not sm90")
    if spec.alignment < ALIGNMENT_BYTES:
        raise UnsupportedError(f"TMA needs the lines of a and b to start on {ALIGNMENT_BYTES} bytes")
    if spec.operands not in (None, WeightType.FP8):
        raise UnsupportedError(f"stock kernels for sm90 take fp8 operands, but not {spec.operands} ones")
    if (spec.operands or spec.sparse or spec.weights) and not (spec.a_is_k_major and spec.b_is_k_major):
        raise UnsupportedError("with an 8-bit or sparse weight, both operands must be contiguous along K")
    if spec.weights:
        if spec.weights.dtype is WeightType.INT4:
            raise UnsupportedError("stock kernels take int8 or fp8 weights, but not int4")
        check_scales(spec.weights)


def check_problem(spec: GemmSpec, problem: Problem) -> None:
    """M is free: when `a` is contiguous along it, only the launch knows whether its lines are padded."""
    _check_extent("N", problem.n, spec.dtype.bytes)
    if spec.a_is_k_major or spec.b_is_k_major:
        _check_extent("K", problem.k, weight_bytes(spec))


def weight_bytes(spec: GemmSpec) -> int:
    """Of an element that `b` stores."""
    return 1 if spec.weights else spec.operand_bytes


def _check_extent(name: str, extent: int, element_bytes: int) -> None:
    if extent % (unit := ALIGNMENT_BYTES // element_bytes):
        raise UnsupportedError(f"{name} is {extent}, and stock kernels for sm90 need a multiple of {unit}")
