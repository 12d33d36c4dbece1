"""What CUTLASS 2.x can run. Each check raises UnsupportedError with the reason."""

from math import gcd

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.kernel import Config
from cutlass_backend.kernels.stock.epilogue import check_scales
from cutlass_backend.kernels.stock.sm80 import space
from cutlass_backend.kernels.stock_sm80_config import StockSm80Config
from cutlass_backend.spec import DType, GemmSpec, Gpu, Problem, WeightType
from cutlass_backend.spec.formats import SEMI_STRUCTURED_CHANNELS
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

_SHALLOWEST_SPARSE_TILE = 64


def check_spec(spec: GemmSpec) -> None:
    if spec.dtype not in (DType.BF16, DType.FP16):
        raise UnsupportedError(f"the operands are {spec.dtype}; our kernels take bf16 or fp16")
    if spec.operands:
        raise UnsupportedError("there are no sm80 kernels for 8-bit operands")
    if spec.sparse and not spec.semi_structured:
        raise UnsupportedError("on sm80, stock kernels read a 2:4 weight only in torch's layout; set semi_structured")
    if spec.weights:
        if spec.weights.dtype is not WeightType.INT8:
            raise UnsupportedError(f"CUTLASS 2.x has no kernel for {spec.weights.dtype} weights; the lean family has")
        check_scales(spec.weights)
    is_plain = spec.a_is_k_major and spec.b_is_k_major and spec.alignment == ALIGNMENT_BYTES
    if (spec.weights or spec.sparse) and not is_plain:
        raise UnsupportedError("with a compressed weight, both operands must be contiguous along K, and aligned")


def check_problem(spec: GemmSpec, problem: Problem) -> None:
    if spec.weights and problem.k % ALIGNMENT_BYTES:
        raise UnsupportedError(f"the stock int8 kernel needs a K that is a multiple of {ALIGNMENT_BYTES}")
    if spec.sparse and (problem.n % SEMI_STRUCTURED_CHANNELS or problem.k % _SHALLOWEST_SPARSE_TILE):
        units = f"{SEMI_STRUCTURED_CHANNELS} and {_SHALLOWEST_SPARSE_TILE}"
        raise UnsupportedError(f"torch's sparse layout needs N and K to be multiples of {units}")


def widest_vector(spec: GemmSpec, problem: Problem) -> int:
    """A load must not cross the end of a line."""
    m, n, k, _ = problem
    return gcd(spec.alignment // spec.dtype.bytes, k if spec.a_is_k_major else m, k if spec.b_is_k_major else n)


def config_obstacle(spec: GemmSpec, config: Config) -> str | None:
    assert isinstance(config, StockSm80Config)
    if config.vector * spec.dtype.bytes > spec.alignment:
        return f"its loads are wider than the operands' alignment of {spec.alignment} bytes"
    if config not in space.configs(spec, config.vector):
        return "CUTLASS does not list this tile for this kind of weight and width of load; see `candidates`"
    return None


def suits(spec: GemmSpec, config: Config, problem: Problem, gpu: Gpu) -> bool:
    assert isinstance(config, StockSm80Config)
    depth_unit = config.tile_k if spec.sparse else ALIGNMENT_BYTES if spec.weights else 1
    fits = space.shared_bytes(spec, config) <= gpu.shared_bytes
    return fits and problem.k % depth_unit == 0 and config.vector <= widest_vector(spec, problem)
