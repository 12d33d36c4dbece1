"""Fills in the lean templates."""

from math import gcd

from cutlass_backend import templates
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.families.lean import support
from cutlass_backend.spec import AmpereConfig, Arch, Broadcast, DType, GemmSpec, Input, Kernel, LeanConfig
from cutlass_backend.toolchain.nvrtc import NvrtcSources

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
    line, out_width = _LINE_BYTES // spec.operand_bytes, gcd(config.tile_n, 64)
    boxes = {
        "a": (line, a.box_lines),
        "b": (min(line, b.depth // 2) if spec.sparse else line, b.box_lines),
        "out": (16, out_width) if config.swap else (out_width, 16),
    }
    if weights := spec.weights:
        boxes["b"] = min(_LINE_BYTES, weights.code_bytes(b.depth) if b.k_major else b.extent), b.box_lines
        boxes["side"] = b.extent, weights.groups(b.depth)
    return {
        "mainloop": "mixed" if weights else "sparse" if spec.sparse else "dense",
        "atom": _atom(spec, config.tile_n),
        "extended_atom": config.tile_n not in STANDARD_WIDTHS,
        "lhs": lhs,
        "rhs": rhs,
        "boxes": boxes,
        "shared_bytes": config.shared_bytes,
        "inputs": _inputs(spec, config.swap),
    }


def _atom(spec: GemmSpec, width: int) -> str:
    if spec.operands:
        return f"GMMA_64x{width}x64_F32E4M3E4M3_SS_TN"
    types = f"F32{_ATOM_TYPES[spec.dtype] * 2}"
    return (
        f"GMMA_64x{width}x32_{types}_SS"
        if spec.sparse
        else f"MMA_64x{width}x16_{types}_{'RS' if spec.weights else 'SS'}"
    )


def _inputs(spec: GemmSpec, swap: bool) -> list[dict[str, str]]:
    return [{"reader": _reader(x, swap), "element": x.dtype} for x in spec.epilogue.inputs]


def _reader(node: Input, swap: bool) -> str:
    """The struct that reads this input, in the MMA's frame."""
    if node.broadcast is Broadcast.FULL:
        return "PerElement"
    return "PerColumn" if node.broadcast is (Broadcast.COLUMN if swap else Broadcast.ROW) else "PerRow"
