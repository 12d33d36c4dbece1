"""Keeps GEMMs in a form that reaches the autotuner."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._inductor import config, decomposition
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_backend import log
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import tokens, traced


@cache
def install() -> None:
    """Amends Inductor's own table. Passing a table to `compile_fx` would turn off the FX cache in torch 2.14."""
    table = decomposition.decompositions
    amendments: dict[Any, Callable[..., Any]] = {
        torch.ops.aten.mm.default: _keep_single_rows,
        torch.ops.aten.addmm.default: _give_bias_a_dimension,
    }
    table.update({op: partial(_if_selected, amend, table[op]) for op, amend in amendments.items() if op in table})
    decomposition.fast_random_decomps.cache_clear()  # it keeps a copy of the table


def _if_selected(amend: Callable[..., Any], decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return amend(decompose, *args, **kwargs) if tokens.is_selected() else decompose(*args, **kwargs)


def _keep_single_rows(decompose: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """Inductor would turn an mm with M = 1 into a multiply and a sum, before any GEMM backend is asked."""
    if config.coordinate_descent_tuning and statically_known_true(a.shape[0] == 1):
        try:
            traced.check_mm(a, b)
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
