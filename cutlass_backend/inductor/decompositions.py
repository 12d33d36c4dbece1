"""Keeps GEMMs in a form that reaches the autotuner."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._inductor import config, decomposition
from torch._inductor.pattern_matcher import Arg, CallFunction, Match
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import patterns, tokens, traced
from cutlass_backend.inductor.compressed.quantised_weight import is_quantised

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]


@cache
def install() -> None:
    """Amends Inductor's own table. Passing a table to `compile_fx` would turn off the FX cache in torch 2.14."""
    table = decomposition.decompositions
    amendments: dict[Any, Callable[..., Any]] = {
        **dict.fromkeys(_PRODUCTS, _keep_single_rows),
        torch.ops.aten.addmm.default: _give_bias_a_dimension,
    }
    table.update({op: partial(_if_selected, amend, table[op]) for op, amend in amendments.items() if op in table})
    decomposition.fast_random_decomps.cache_clear()  # it keeps a copy of the table
    patterns.register_pass(_stack_rows)
    patterns.register(CallFunction(_PRODUCTS, Arg(), Arg()), _is_kept_in_vain, _decompose_after_all)


def _if_selected(amend: Callable[..., Any], decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return amend(decompose, *args, **kwargs) if tokens.is_selected() else decompose(*args, **kwargs)


def _keep_single_rows(decompose: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """Inductor would turn a product with M = 1 into a multiply and a sum, before any GEMM backend is asked.

    Whether we want it depends on where the weight comes from, which only the finished graph tells.
    """
    if config.coordinate_descent_tuning and _is_single_row(a, b):
        try:
            traced.check_activations(a)
        except UnsupportedError as reason:
            traced.log_declined("mm", (a, b), reason)
        else:
            return NotImplemented
    return decompose(a, b)


def _is_single_row(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A bmm counts when its whole batch shares one matrix, as when `linear` is given `x[:, -1:]`."""
    has_one_matrix = b.dim() == 2 or statically_known_true(b.stride(0) == 0) or statically_known_true(b.shape[0] == 1)
    return has_one_matrix and statically_known_true(a.shape[-2] == 1)


def _is_one_mm(match: Match) -> bool:
    a, b = (traced.value(node) for node in match.args)
    if not _is_single_row(a, b) or is_quantised(match.args[1]):
        return False
    with V.fake_mode:
        return traced.is_served(a[:, 0], b[0])


def _stack_rows(graph: Graph) -> None:
    """A bmm would read the matrix once for each row."""
    bmm = torch.ops.aten.bmm.default
    for node in graph.find_nodes(op="call_function", target=bmm):
        match: Any = CallFunction(bmm, Arg(), Arg()).match(node)
        if _is_one_mm(match):
            match.replace_by_example(lambda a, b: torch.mm(a[:, 0], b[0]).view(-1, 1, b.shape[2]), match.args)


def _is_kept_in_vain(match: Match) -> bool:
    a, b = (traced.value(node) for node in match.args)
    if not (config.coordinate_descent_tuning and _is_single_row(a, b)):
        return False
    try:
        traced.check_activations(a)
    except UnsupportedError:  # so it was Inductor that kept it, as it does on a CPU
        return False
    if is_quantised(match.args[1]):  # and declined; a dense kernel would need it dequantised to memory
        return True
    try:
        traced.check_mm(a, b)
    except UnsupportedError as reason:
        traced.log_declined("mm" if a.dim() == 2 else "bmm", (a, b), reason)
        return True
    return False


def _decompose_after_all(match: Match, a: Node, b: Node) -> None:
    def reduction(*operands: Any) -> Any:
        return (decomposition.mm if operands[0].dim() == 2 else decomposition.bmm)(*operands)

    match.replace_by_example(reduction, [a, b])


def _give_bias_a_dimension(decompose: Callable[..., Any], bias: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """With autotuning on, torch 2.14 fails to lower an addmm whose bias has none."""
    if bias.dim() == 0:
        return torch.addmm(bias.unsqueeze(0), *args, **kwargs)
    return decompose(bias, *args, **kwargs)
