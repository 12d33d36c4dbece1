"""What the lean kernels share: support rules, the cost of a quantised weight, and rendering for NVRTC."""

from cutlass_backend import templates
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels.config import TARGETS, Config, functions_in
from cutlass_backend.spec import (
    Arch,
    Broadcast,
    DType,
    GemmSpec,
    Gpu,
    Input,
    Problem,
    SpecialType,
    WeightFormat,
    WeightType,
    Zeros,
)
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, MAX_GROUPS
from cutlass_backend.spec.shapes import MAX_ELEMENTS

_QUANTISED_DRAM_EFFICIENCY = 0.878  # fitted to H100 timings
_NORM_LAUNCH_US = 1.2


def check_spec(spec: GemmSpec, arch: Arch, *, has_narrow_loads: bool = False) -> None:
    if arch is not Arch.SM90 and spec.operands:
        raise UnsupportedError(f"there are no lean {spec.operands} kernels for {arch}; 8-bit operands need sm90")
    if arch is not Arch.SM90 and spec.grouped and not spec.weights:
        raise UnsupportedError(f"on {arch}, the weights of a grouped GEMM must be quantised")
    if spec.semi_structured:
        raise UnsupportedError("only stock kernels for sm80 read the metadata of torch's sparse tensors")
    if spec.alignment < ALIGNMENT_BYTES and not has_narrow_loads:
        raise UnsupportedError("each row or column of a and b must start on 16 bytes")
    if arch is not Arch.SM90 and (feature := spec.hopper_feature):
        raise UnsupportedError(f"only lean kernels for sm90 take {feature}")
    if spec.prologue and not (spec.a_is_k_major and spec.alignment == ALIGNMENT_BYTES):
        raise UnsupportedError("with a prologue, the rows of a must be contiguous, and start on 16 bytes")
    if spec.a.dtype is WeightType.INT4:
        raise UnsupportedError("there are no kernels for int4 activations")
    if spec.a.dtype is DType.FP32:
        raise UnsupportedError("the operands are fp32; our kernels take bf16 or fp16, or TF32 where it is allowed")
    if (spec.grouped or spec.block_scaled) and not spec.a_is_k_major:
        raise UnsupportedError("the rows of a grouped or block-scaled GEMM must be contiguous along K")
    if spec.grouped_k and (spec.a_is_k_major or spec.b_is_k_major):
        raise UnsupportedError("for groups along K, a must be column-major and b row-major")
    if spec.gated and not spec.b_is_k_major:
        raise UnsupportedError("the weights of a gated GEMM must be contiguous along K")
    if spec.b.dtype is WeightType.INT4 and not spec.b_is_k_major:
        raise UnsupportedError("int4 codes are packed along K, so b must be column-major")


def check_problem(spec: GemmSpec, problem: Problem) -> None:
    m, n, k, batches = problem
    shapes = (m * n, m * k, n * k) if spec.batched else (n * k,) if spec.grouped else (m * n,)
    if batches * max(shapes) > MAX_ELEMENTS:
        raise UnsupportedError(f"{problem} has an operand of more than {MAX_ELEMENTS} elements")
    if spec.has_offsets and problem.batches > MAX_GROUPS:
        raise UnsupportedError(f"there are {problem.batches} groups, and our kernels take at most {MAX_GROUPS}")
    if spec.prologue and k % 8:
        raise UnsupportedError("with a prologue, K must be a multiple of 8")


def separate_norm_us(spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
    if not spec.prologue:
        return 0
    matrices = 2 * (1 + spec.prologue.adds_residual)
    return _NORM_LAUNCH_US + matrices * problem.m * problem.k * spec.operand_bytes / gpu.peak_bytes_per_us


def dequantising_instructions(weights: WeightFormat) -> float:
    """How many instructions a thread takes to dequantise its eight weights for one MMA."""
    convert = {WeightType.INT4: 9, WeightType.INT8: 12, WeightType.FP8: 16}[weights.dtype]
    if not weights.group_size:
        return convert
    scale = 8 if weights.scale_dtype is DType.FP32 else 4 * (weights.zeros is not Zeros.NONE)
    return convert + scale + 100 * weights.extra_tensors / weights.group_size  # to read each group's scale and zero


def quantised_row_bytes(weights: WeightFormat, tile_k: int) -> int:
    """What a pipeline stage holds for one output channel: its codes, and any scales and zeros that vary along K."""
    return weights.code_bytes(tile_k) + (weights.scale_bytes(tile_k) if weights.group_size else 0)


def quantised_dram_us(weights: WeightFormat, problem: Problem, gpu: Gpu) -> float:
    """The time to read the whole weight once."""
    weight_bytes = problem.n * (weights.code_bytes(problem.k) + weights.scale_bytes(problem.k))
    return weight_bytes / (gpu.peak_bytes_per_us * _QUANTISED_DRAM_EFFICIENCY)


def is_too_wide(tile_n: int, tiles_across: int, m: int) -> bool:
    """Whether a narrower tile covers M as well. Such waste is so cheap that these tiles would crowd out all others."""
    return (tile_n - 16) * tiles_across >= m


def outputs(spec: GemmSpec) -> list[DType | SpecialType]:
    """The types of the result, and then of the intermediates that the epilogue stores."""
    return [spec.out_dtype, *(store.dtype for store in spec.epilogue.stores)]


def reader(node: Input, swap: bool) -> str:
    """The C++ struct that reads this epilogue input, whose rows and columns are the MMA's."""
    if all(node.broadcast.varies):
        return "PerElement"
    return "PerColumn" if node.broadcast is (Broadcast.COLUMN if swap else Broadcast.ROW) else "PerRow"


def render(template: str, config: Config, spec: GemmSpec, arch: Arch, name: str, **context: object) -> NvrtcSources:
    """Renders templates/lean/`template`.cu.jinja, and a host side that includes `template`_launcher.h."""
    context |= {"name": name, "spec": spec, "config": config, "outputs": outputs(spec)}
    context["has_separate_norm"] = config.has_separate_norm(spec)
    return NvrtcSources(
        device=templates.render(f"lean/{template}.cu.jinja", functions=functions_in(spec.epilogue), **context),
        host=templates.render("lean/launcher.c.jinja", launcher=template, has_ptx=arch is not Arch.SM90, **context),
        target=TARGETS[arch],
    )
