"""Triton's choices for `fused_gemm`: Inductor's templates, with our epilogue and any cast of the weight fused in.

Inductor fuses those only after it has autotuned, so its own choices would be timed on less work than our kernels.
"""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from math import pi, sqrt
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.kernel.bmm import bmm_template
from torch._inductor.kernel.mm import mm_template
from torch._inductor.kernel.mm_common import load_kernel_template
from torch._inductor.kernel_inputs import MMKernelInputs
from torch._inductor.lowering import expand
from torch._inductor.select_algorithm import TritonTemplate
from torch._inductor.utils import use_triton_template
from torch._inductor.virtualized import V, ops

from cutlass_backend import log
from cutlass_backend.inductor.choices import LoweredGemm
from cutlass_backend.inductor.fused_op import Pattern
from cutlass_backend.inductor.unfused import round_in_kernel
from cutlass_backend.jit.cache import digest
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Call, Constant, Epilogue, GemmSpec, Input, WeightType
from cutlass_backend.spec.epilogue import ROUNDINGS
from cutlass_backend.spec.functions import FUNCTIONS

_DOT, _DOT_WITH_CAST = "tl.dot(a, b,", "tl.dot(a, b.to(a.dtype),"
_FP8_CAPABILITY = (8, 9)


class _CastTemplate(TritonTemplate):
    @property
    def uid(self) -> str:
        """Inductor looks up the configs to try by this key, and those of its mm template suit this one."""
        return mm_template.uid


def choices(lowered: LoweredGemm, pattern: Pattern) -> list[ir.ChoiceCaller]:
    spec = lowered.spec
    if pattern is Pattern.PACKED or spec.sparse or spec.row_operands or not use_triton_template(lowered.layout):
        return []
    if obstacle := _obstacle(lowered):
        log.info(f"Triton's template is not a choice for {lowered.problem}: {obstacle}")
        return []
    a, b, *rest = lowered.inputs
    suffix = [ir.ExternKernel.realize_input(expand(ir.TensorBox(node), lowered.layout.size)) for node in rest]
    options: dict[str, Any] = {
        "suffix_args": len(suffix),
        "epilogue_fn": partial(_epilogue, spec),
        "epilogue_fn_hash": f"{__name__}-{digest(spec.to_json())}",
    }
    if spec.operands:
        is_int8 = spec.operands is WeightType.INT8
        options["ACC_TYPE"] = "tl.int32" if is_int8 else "tl.float32"
        options["USE_FAST_ACCUM"] = spec.fast_accumulation
    template = bmm_template if spec.batched else _cast_template() if spec.weights else mm_template
    op = "bmm" if spec.batched else "int_mm" if spec.operands else "mm"  # whose configs it takes
    inputs = MMKernelInputs([a, b, *suffix], out_dtype=lowered.layout.dtype, mat1_idx=0, mat2_idx=1)
    found: list[ir.ChoiceCaller] = V.choices.get_template_configs(inputs, [template], op, {template.uid: options})
    return found


def _obstacle(lowered: LoweredGemm) -> str | None:
    spec, weights = lowered.spec, lowered.spec.weights
    if spec.gated or spec.parts or spec.epilogue.stores:
        return "it has one weight and one result"
    if spec.prologue or spec.has_partial_inputs:
        return "it has no prologue, and no input that broadcasts over a part of M"
    if any(node.get_dtype() != V.graph.get_dtype(node.get_name()) for node in lowered.inputs):
        return "it would read a buffer in the dtype that it had before `view(dtype)`"
    if not weights:
        return None
    if _DOT not in _source():
        return "this release's template has no place for the cast"
    if weights.group_size:
        return "it cannot apply grouped scales"
    if weights.dtype is WeightType.FP8 and torch.cuda.get_device_capability(lowered.device) < _FP8_CAPABILITY:
        return "Triton cannot read e4m3 on this GPU"
    return None


def _epilogue(spec: GemmSpec, *arguments: Any) -> Any:
    acc, *inputs = map(_float, arguments)
    if spec.b.extra_tensors:
        acc = acc * inputs.pop(0)

    @cache
    def visit(node: Epilogue) -> Any:
        match node:
            case Constant(number):
                return _constant(number)
            case Input(index):
                return inputs[index]
            case Call(function, operands):
                return (_COMPOSITES.get(function) or getattr(ops, FUNCTIONS[function].torch or function))(
                    *map(visit, operands)
                )
        return acc

    return visit(spec.epilogue).value


def _float(x: Any) -> Any:
    return ops.to_dtype(x, torch.float32)


def _constant(number: float) -> Any:
    return ops.constant(number, torch.float32)


def _gelu(x: Any, gate: Any) -> Any:
    return x * _constant(0.5) * (gate + _constant(1))


def _compare(name: str, x: Any, y: Any) -> Any:
    return _float(getattr(ops, name)(x, y))


# The epilogue functions that are not one of Inductor's `ops` under torch's name for them.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    **{name: partial(_compare, name) for name in ("lt", "le", "eq", "ne")},
    "div": lambda x, y: ops.truediv(x, y),
    "where": lambda condition, x, y: ops.where(ops.ne(condition, _constant(0)), x, y),
    "silu": lambda x: x * ops.sigmoid(x),
    "gelu": lambda x: _gelu(x, ops.erf(x * _constant(sqrt(0.5)))),
    "gelu_tanh": lambda x: _gelu(x, ops.tanh((x + x * x * x * _constant(0.044715)) * _constant(sqrt(2 / pi)))),
    **{name: partial(round_in_kernel, torch_dtype(dtype)) for dtype, name in ROUNDINGS.items()},
}


@cache
def _source() -> str:
    return str(load_kernel_template("triton_mm"))


@cache
def _cast_template() -> TritonTemplate:
    source = _source().replace(_DOT, _DOT_WITH_CAST)
    # The options of Inductor's own template, whose names differ between releases.
    names = [x for x in signature(TritonTemplate).parameters if x.startswith(("cache_codegen", "prologue_loads"))]
    return _CastTemplate("mm_cast", mm_template.grid, source, **dict.fromkeys(names, True))
