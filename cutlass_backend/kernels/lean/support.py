"""What the lean family can run. Each check raises UnsupportedError with the reason."""

from typing import NamedTuple

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.ampere_config import AmpereConfig
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.kernel import Config
from cutlass_backend.spec import Arch, Broadcast, DType, GemmSpec, Gpu, Input, Problem, SpecialType, WeightType
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES


class Operand(NamedTuple):
    """One side of the MMA, as OperandTile in operand.cuh sees it. Its extent is that of one weight."""

    name: str
    k_major: bool
    extent: int
    depth: int
    sharers: int

    @property
    def order(self) -> str:
        return "Major::K" if self.k_major else "Major::MN"

    @property
    def lines(self) -> int:
        return self.extent if self.k_major else self.depth

    @property
    def box_lines(self) -> int:
        return self.lines // self.sharers


def operands(spec: GemmSpec, config: LeanConfig) -> tuple[Operand, Operand]:
    """The MMA's left and right operands."""
    sides = [(config.tile_m, config.cluster_n), (config.tile_n, config.cluster_m)]
    (a_extent, a_sharers), (b_extent, b_sharers) = reversed(sides) if config.swap else sides
    a = Operand("a", spec.a_is_k_major, a_extent, config.tile_k, a_sharers)
    b = Operand("b", spec.b_is_k_major, b_extent // (1 + spec.gated), config.tile_k, b_sharers)
    return (b, a) if config.swap else (a, b)


def delivered_input(spec: GemmSpec, config: LeanConfig) -> Input | None:
    """The full matrix that comes through the ring, as in delivery.cuh. A tile of one slab loads it in time without."""
    slab_bytes = config.consumers * 64 * min(config.tile_n, 64) * 2
    if spec.gated or config.pingpong or config.split_k > 1 or config.accumulators <= 32:
        return None
    matrices = (x for x in spec.epilogue.inputs if x.broadcast is Broadcast.FULL and x.dtype.bytes == 2)
    return next(matrices, None) if slab_bytes <= config.stage_bytes else None


def check_spec(spec: GemmSpec, arch: Arch) -> None:
    if arch is not Arch.SM90 and (spec.operands or not (spec.weights or spec.sparse)):
        raise UnsupportedError(f"there are no lean {spec.operands or 'dense'} kernels for {arch}; they need sm90")
    if spec.semi_structured:
        raise UnsupportedError("only stock kernels for sm80 read the metadata of torch's sparse tensors")
    if spec.alignment < ALIGNMENT_BYTES:
        raise UnsupportedError("the lines of a and b must start on 16 bytes")
    if arch is not Arch.SM90 and (feature := spec.hopper_feature):
        raise UnsupportedError(f"only lean kernels for sm90 take {feature}")
    if spec.operands is WeightType.INT4:
        raise UnsupportedError("there are no kernels for int4 activations")
    if spec.sparse and (spec.operands is WeightType.INT8 or spec.e5m2):
        raise UnsupportedError("the only 8-bit operands that sparse kernels take are e4m3")
    if spec.sparse and spec.gated:
        raise UnsupportedError("there are no gated kernels for 2:4 weights")
    is_k_major = spec.a_is_k_major and spec.b_is_k_major
    if spec.sparse and not is_k_major:
        raise UnsupportedError("with a sparse weight, both operands must be contiguous along K")
    if spec.dtype is DType.FP32 and not (spec.operands or spec.tf32):
        raise UnsupportedError("the operands are fp32; our kernels take bf16 or fp16, or TF32 where it is allowed")
    if spec.operand_bytes != 2 and not is_k_major:
        raise UnsupportedError("operands of 8 or 32 bits must both be contiguous along K")
    if spec.gated and not spec.b_is_k_major:
        raise UnsupportedError("the weights of a gated GEMM must be contiguous along K")
    if spec.weights and spec.weights.dtype is WeightType.INT4 and not spec.b_is_k_major:
        raise UnsupportedError("int4 codes are packed along K, so b must be column-major")
    if arch is Arch.SM80 and not is_k_major:
        raise UnsupportedError(f"on {arch}, both operands must be contiguous along K")


def check(spec: GemmSpec, _problem: Problem, arch: Arch) -> None:
    check_spec(spec, arch)


def config_obstacle(spec: GemmSpec, config: Config, arch: Arch) -> str | None:
    if isinstance(config, AmpereConfig) and (needed := config.shared_bytes(spec)) > Gpu.typical(arch).shared_bytes:
        return f"it needs {needed} bytes of shared memory, which no {arch} GPU has"
    if isinstance(config, DecodeConfig) and (config.tile_m < 16 if spec.weights else config.tile_n < 8):
        return "only a dense weight has tiles of 8 rows, and only a quantised one has tiles of 4 tokens"
    if not isinstance(config, LeanConfig):
        return None if spec.a_is_k_major and spec.b_is_k_major else "both operands must be contiguous along K"
    if arch is not Arch.SM90:
        return "it uses TMA and WGMMA, which need sm90"
    if spec.gated and not config.swap and config.tile_n % 32:
        return "unless a gated kernel swaps its operands, its tile_n is a multiple of 32"
    if spec.gated and config.swap and (config.blocks > 1 or config.cluster_n > 1):
        return "a gated kernel that swaps its operands gives a warpgroup 64 rows, and does not multicast its weights"
    if spec.out_dtype is SpecialType.INT32 and config.split_k > 1:
        return "splits of K are added in fp32, which would round an int32 result"
    for operand in operands(spec, config):
        if not operand.k_major and operand.extent % 64:
            return "an operand that is not contiguous along K needs a tile extent that is a multiple of 64"
        if operand.lines % (8 * operand.sharers):
            return f"{operand.sharers} CTAs cannot share {operand.lines} lines in multiples of 8"
    return None
