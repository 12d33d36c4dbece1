"""Triton's rows in the race: Inductor's mm template and configs, with the cast, the scale and the bias fused.

Inductor fuses those only after its own race, so its rows would be timed on a weight that was already cast.
"""

from functools import cache, partial
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.kernel.mm import mm_template
from torch._inductor.kernel.mm_common import load_kernel_template
from torch._inductor.kernel_inputs import MMKernelInputs
from torch._inductor.lowering import expand
from torch._inductor.select_algorithm import TritonTemplate
from torch._inductor.utils import use_triton_template
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.inductor.site import Site
from cutlass_backend.spec import WeightType

_DOT, _DOT_WITH_CAST = "tl.dot(a, b,", "tl.dot(a, b.to(a.dtype),"
_FP8_CAPABILITY = (8, 9)


class _CastTemplate(TritonTemplate):
    @property
    def uid(self) -> str:
        """The key under which Inductor finds the configs to try."""
        return mm_template.uid


def choices(site: Site) -> list[ir.ChoiceCaller]:
    if not use_triton_template(site.layout):
        return []
    if obstacle := _obstacle(site):
        log.info(f"Triton's template sits out {site.problem} with {site.spec.weights} weights: {obstacle}")
        return []
    a, b, *rest = site.inputs
    suffix = [ir.ExternKernel.realize_input(expand(ir.TensorBox(node), site.layout.size)) for node in rest]
    is_scaled = site.spec.side_operands > 0
    epilogue = {
        "suffix_args": len(suffix),
        "epilogue_fn": partial(_epilogue, is_scaled),
        "epilogue_fn_hash": f"{__name__}-{is_scaled}",
    }
    inputs = MMKernelInputs([a, b, *suffix], mat1_idx=0, mat2_idx=1)
    rows: list[ir.ChoiceCaller] = V.choices.get_template_configs(
        inputs, [_template()], "mm", {mm_template.uid: epilogue}
    )
    return rows


def _obstacle(site: Site) -> str | None:
    weights = site.spec.weights
    assert weights
    if _DOT not in _source():
        return "this release's template has no place for the cast"
    if weights.group_size:
        return "it cannot apply grouped scales"
    if weights.dtype is WeightType.FP8 and torch.cuda.get_device_capability(site.device) < _FP8_CAPABILITY:
        return "Triton cannot read e4m3 on this GPU"
    if any(node.get_dtype() != V.graph.get_dtype(node.get_name()) for node in site.inputs):
        return "it would read a buffer in the dtype that it had before `view(dtype)`"
    return None


def _epilogue(is_scaled: bool, acc: Any, *inputs: Any) -> Any:
    if is_scaled:
        acc = V.ops.mul(acc, inputs[0])
    return V.ops.add(acc, inputs[-1]) if len(inputs) > is_scaled else acc


@cache
def _source() -> str:
    return str(load_kernel_template("triton_mm"))


@cache
def _template() -> TritonTemplate:
    source = _source().replace(_DOT, _DOT_WITH_CAST)
    return _CastTemplate(
        "mm_cast", mm_template.grid, source, cache_codegen_enabled_for_template=True, prologue_loads_all_inputs=True
    )
