"""Fills in the lean templates."""

from math import gcd

from cutlass_backend import templates
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.families.lean import support
from cutlass_backend.spec import Broadcast, DType, Input, Kernel
from cutlass_backend.toolchain.build import Sources

# CUTLASS keeps the atoms of other widths in a header that takes longer to parse.
STANDARD_WIDTHS = (16, 32, 64, 96, 128, 192, 256)
_ATOM_TYPES = {DType.BF16: "BF16", DType.FP16: "F16"}


def render(kernel: Kernel) -> Sources:
    spec, config = kernel.spec, kernel.config
    support.check_spec(spec, kernel.arch)
    if obstacle := support.config_obstacle(spec, config):
        raise UnsupportedError(f"{kernel.name}: {obstacle}")

    lhs, rhs = support.operands(spec, config)
    box_width = gcd(config.tile_n, 64)
    context = {
        "name": kernel.name,
        "config": config,
        "element": spec.dtype,
        "atom": f"MMA_64x{config.tile_n}x16_F32{_ATOM_TYPES[spec.dtype] * 2}_SS",
        "extended_atom": config.tile_n not in STANDARD_WIDTHS,
        "lhs": lhs,
        "rhs": rhs,
        "a": rhs if config.swap else lhs,
        "b": lhs if config.swap else rhs,
        "out_box": (16, box_width) if config.swap else (box_width, 16),
        "epilogue": spec.epilogue,
        "inputs": [{"reader": _reader(x, config.swap), "element": x.dtype} for x in spec.epilogue.inputs],
    }
    return Sources(
        device=templates.render("lean/dense_sm90.cu.jinja", **context),
        host=templates.render("lean/launcher.c.jinja", **context),
        target="sm_90a",
    )


def _reader(node: Input, swap: bool) -> str:
    """The struct of inputs.cuh that reads this input, in the MMA's frame."""
    if node.broadcast is Broadcast.FULL:
        return "PerElement"
    return "PerColumn" if node.broadcast is (Broadcast.COLUMN if swap else Broadcast.ROW) else "PerRow"
