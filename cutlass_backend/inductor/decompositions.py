"""Keeps GEMMs in a form that reaches the autotuner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_backend import families, log
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import dtype_of, layout_of
from cutlass_backend.spec import GemmSpec, Layout, Problem

Table = dict[Any, Callable[..., Any]]


def amended(table: Table) -> Table:
    ours: Table = {torch.ops.aten.mm.default: _keep_single_rows, torch.ops.aten.addmm.default: _give_bias_a_dimension}
    return {**table, **{op: partial(amend, table[op]) for op, amend in ours.items() if op in table}}


def _keep_single_rows(decompose: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """Inductor would turn an mm with M = 1 into a multiply and a sum, before any GEMM backend is asked."""
    numbers = (*b.shape, *b.stride())
    at_risk = config.coordinate_descent_tuning and statically_known_true(a.shape[0] == 1)
    if at_risk and all(isinstance(number, int) for number in numbers):
        try:
            layout_of("b", b.shape, b.stride(), 0, Layout.COLUMN)
            families.check(GemmSpec(dtype_of(a.dtype)), Problem(1, b.shape[1], b.shape[0]), gpu_of(a.device))
        except UnsupportedError as reason:
            log.info(f"declined mm(1x{b.shape[0]}, {b.shape[0]}x{b.shape[1]}): {reason}")
        else:
            return NotImplemented
    return decompose(a, b)


def _give_bias_a_dimension(decompose: Callable[..., Any], bias: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """With autotuning on, torch 2.14 fails to lower an addmm whose bias has none."""
    if bias.dim() == 0:
        return torch.addmm(bias.unsqueeze(0), *args, **kwargs)
    return decompose(bias, *args, **kwargs)
