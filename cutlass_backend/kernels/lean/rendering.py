"""Fills in the lean templates."""

from math import gcd

from cutlass_backend import templates
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels.ampere_config import AmpereConfig
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.kernels.lean import support
from cutlass_backend.kernels.typed_config import TypedConfig
from cutlass_backend.spec import Arch, Broadcast, DType, GemmSpec, Input, SpecialType, WeightType

# CUTLASS keeps the atoms of other widths in a header that takes longer to parse.
STANDARD_WIDTHS = (16, 32, 64, 96, 128, 192, 256)
_ATOM_TYPES = {DType.BF16: "BF16", DType.FP16: "F16"}
_TARGETS = {Arch.SM80: "sm_80", Arch.SM90: "sm_90a"}
_LINE_BYTES = 128  # the widest swizzle


def render(kernel: Kernel) -> NvrtcSources:
    spec, config = kernel.spec, kernel.config
    support.check_spec(spec, kernel.arch)
    if obstacle := support.config_obstacle(spec, config, kernel.arch):
        raise UnsupportedError(f"{kernel.name}: {obstacle}")

    context = {"name": kernel.name, "spec": spec, "config": config, "has_ptx": kernel.arch is Arch.SM80}
    context["outputs"] = _outputs(spec)
    if isinstance(config, LeanConfig):
        template, launcher = "sm90/gemm", "sm90/launcher.h"
        context |= _gemm_context(spec, config)
    elif isinstance(config, AmpereConfig):
        template, launcher = "sm80/gemm", "sm80/gemm_launcher.h"
        context |= {"shared_bytes": config.shared_bytes(spec), "inputs": _inputs(spec, swap=True)}
    else:
        template, launcher = "sm80/decode", "sm80/launcher.h"
    return NvrtcSources(
        device=templates.render(f"lean/{template}.cu.jinja", **context),
        host=templates.render("lean/launcher.c.jinja", launcher=launcher, **context),
        target=_TARGETS[kernel.arch],
    )


def _gemm_context(spec: GemmSpec, config: LeanConfig) -> dict[str, object]:
    lhs, rhs = support.operands(spec, config)
    a, b = (rhs, lhs) if config.swap else (lhs, rhs)
    line = _LINE_BYTES // spec.operand_bytes
    boxes = {"a": (line, a.box_lines), "b": (min(line, b.depth // 2) if spec.sparse else line, b.box_lines)}
    if weights := spec.weights:
        boxes["b"] = min(_LINE_BYTES, weights.code_bytes(b.depth) if b.k_major else b.extent), b.box_lines
        boxes["side"] = b.extent, weights.groups(b.depth)
    elif spec.gated and config.swap:
        boxes["b"] = line, 8  # the two weights interleave
    if delivered := support.delivered_input(spec, config):
        boxes["delivered"] = _slab_box(spec, config, rhs.extent, 2)
    return {
        "mainloop": "mixed" if weights else "sparse" if spec.sparse else "dense",
        "atom": _atom(spec, config.tile_n, lhs, rhs),
        "extended_atom": config.tile_n not in STANDARD_WIDTHS,
        "sums": _sums(spec, config),
        "lhs": lhs,
        "rhs": rhs,
        "boxes": boxes,
        "out_boxes": [_slab_box(spec, config, rhs.extent, output.bytes) for output in _outputs(spec)],
        "shared_bytes": config.shared_bytes,
        "inputs": _inputs(spec, config.swap, has_lines=True, delivered=delivered),
        "delivered": delivered.index if delivered else -1,
    }


def _outputs(spec: GemmSpec) -> list[DType | SpecialType]:
    return [spec.out_dtype, *(store.dtype for store in spec.epilogue.stores)]


def _slab_box(spec: GemmSpec, config: LeanConfig, out_cols: int, element_bytes: int) -> tuple[int, int]:
    """As in SlabBuffer."""
    cols = gcd(out_cols, 64) * 2 // element_bytes
    return (8 if spec.gated else 16, cols) if config.swap else (cols, 16)


def _atom(spec: GemmSpec, width: int, lhs: support.Operand, rhs: support.Operand) -> str:
    depth = (64 if spec.sparse else 32) // spec.operand_bytes
    shape = f"{'SPARSE::GMMA' if spec.sparse else 'MMA'}_64x{width}x{depth}"
    if spec.operands is WeightType.INT8:
        return f"{shape}_S32S8S8_SS_TN"
    if spec.operands:
        return f"{shape}_F32{''.join('E5M2' if x.name == spec.e5m2 else 'E4M3' for x in (lhs, rhs))}_SS_TN<>"
    if spec.tf32:
        return f"{shape}_F32TF32TF32_SS_TN<>"
    types = f"F32{_ATOM_TYPES[spec.dtype] * 2}"
    return (
        f"{shape}_{types}_RS<Major::K, {rhs.order}>"
        if spec.weights
        else f"{shape}_{types}_SS<{lhs.order}, {rhs.order}>"
    )


def _sums(spec: GemmSpec, config: LeanConfig) -> str:
    if spec.operands is WeightType.INT8:
        return "integers" if spec.out_dtype is SpecialType.INT32 else "converted"
    if isinstance(config, TypedConfig) and config.promotes:
        return "overlapped" if config.overlaps else "promoted"
    return "plain"


def _inputs(
    spec: GemmSpec, swap: bool, has_lines: bool = False, delivered: Input | None = None
) -> list[dict[str, str]]:
    return [
        {"reader": "Delivered" if x == delivered else _reader(x, swap, has_lines), "element": x.dtype}
        for x in spec.epilogue.inputs
    ]


def _reader(node: Input, swap: bool, has_lines: bool) -> str:
    """The struct that reads this input, in the MMA's frame."""
    if node.broadcast is Broadcast.FULL:
        return "PerLine" if has_lines and node.dtype.bytes == 2 else "PerElement"
    return "PerColumn" if node.broadcast is (Broadcast.COLUMN if swap else Broadcast.ROW) else "PerRow"
