"""What the stock kernels share: support rules, scales in the epilogue, and `cutlass_library`'s names for types."""

import importlib
from dataclasses import replace
from typing import Any

from cutlass_backend import templates
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit.build import NvccSources
from cutlass_backend.kernels.config import TARGETS, Config, functions_in
from cutlass_backend.spec import Accumulator, Arch, Broadcast, DType, Epilogue, GemmSpec, Input, WeightType, Zeros
from cutlass_backend.spec.epilogue import substitute

_TYPES = {DType.BF16: "bf16", DType.FP16: "f16", DType.FP32: "f32", WeightType.INT8: "s8", WeightType.FP8: "e4m3"}


def check_features(spec: GemmSpec) -> None:
    if feature := spec.hopper_feature:
        raise UnsupportedError(f"only lean kernels for sm90 take {feature}")
    if spec.grouped:
        raise UnsupportedError("only lean kernels take groups")
    if spec.gated or spec.parts:
        raise UnsupportedError("only lean kernels take a second weight")
    if spec.prologue:
        raise UnsupportedError("only lean kernels take a prologue")
    if spec.has_partial_inputs:
        raise UnsupportedError("only lean kernels take an input that broadcasts over a part of M")


def check_scales(spec: GemmSpec) -> None:
    if spec.b.scale_block != (None, 1) or spec.b.zeros is not Zeros.NONE:
        raise UnsupportedError("stock kernels take one scale for each channel, and no zeros")


def scaled_epilogue(spec: GemmSpec) -> Epilogue:
    """The spec's epilogue, with the weight's scales as its first input, which is their place among the operands."""
    if not spec.b.scale_dtype:
        return spec.epilogue
    scaled = Epilogue.acc() * Input(0, Broadcast.ROW, spec.b.scale_dtype)

    def rewritten(node: Epilogue) -> Epilogue:
        if isinstance(node, Input):
            return replace(node, index=node.index + 1)
        return scaled if isinstance(node, Accumulator) else node

    return substitute(spec.epilogue, rewritten)


def cutlass_library(module: str = "library") -> Any:
    """Importing `cutlass_library` is slow, so it waits until a stock kernel is wanted."""
    return importlib.import_module(f"cutlass_library.{module}")


def cpp_name(enum: str, member: str) -> str:
    """How C++ spells a member of one of `cutlass_library`'s enums."""
    library = cutlass_library()
    tags = getattr(library, f"{enum}Tag", None) or getattr(library, f"{enum.removesuffix('Type')}Tag")
    return str(tags[getattr(library, enum)[member]])


def cpp_type(element: DType | WeightType) -> str:
    return cpp_name("DataType", _TYPES[element])


def render(config: Config, spec: GemmSpec, arch: Arch, name: str, **context: object) -> NvccSources:
    epilogue = scaled_epilogue(spec)
    context |= {"name": name, "spec": spec, "config": config, "epilogue": epilogue, "functions": functions_in(epilogue)}
    return NvccSources(templates.render(f"stock/{arch}/gemm.cu.jinja", cpp_type=cpp_type, **context), TARGETS[arch])
