"""`cutlass_backend.report`: which kernel runs each GEMM of a compiled model, and why any was declined."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import compat
from cutlass_backend.inductor.backend_list import PLUGIN

if TYPE_CHECKING:
    from cutlass_backend.inductor.gemm_report import GemmReport

_WIDE = ("fp64", "fp32", "tf32")
_COLUMNS = ("count", "first layer", "op", "M x N x K", "dtypes", "winner", "us", "runner-up", "us")


@dataclass(frozen=True)
class ModelReport:
    gemms: tuple[GemmReport, ...]  # in the order of their graphs
    wide: tuple[GemmReport, ...]  # the GEMMs with fp32 or TF32 operands, if the model is in half precision
    other_graphs: int  # how many more graphs ran, which were compiled without our backend

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        rows = [_COLUMNS, *(_row(group) for group in _alike(self.gemms))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
        for group in _alike([gemm for gemm in self.gemms if gemm.declined]):
            yield f"Declined: {_title(group)}: {group[0].declined}"
        for group in _alike(self.wide):
            yield f"Wide: {_title(group)} runs in {group[0].a} inside a half-precision model, at half the rate or less"
        if self.other_graphs:
            yield f"Not listed: {self.other_graphs} more graphs ran, which were compiled without {PLUGIN}"


def report(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ModelReport:
    """Calls `function(*args, **kwargs)` once, and describes each GEMM of the compiled graphs that it ran.

    `function` is a compiled model, or anything that calls one, such as a training step or `generate`.
    Raises UnsupportedError if it ran no graph that was compiled with our backend.
    """
    if not callable(function):
        raise SpecError(f"report takes a model or a function and then its arguments, not a {type(function).__name__}")
    if fault := compat.probe(compat.REPORT):
        raise UnsupportedError(f"report does not work with this torch ({fault})")
    from cutlass_backend.inductor import gemm_report

    with gemm_report.collect_reports() as found:
        function(*args, **kwargs)
    graphs = [graph for graph in found.values() if graph]
    if not graphs:
        cause = f"its graphs were compiled without {PLUGIN}" if found else "it ran no graph from Inductor"
        raise UnsupportedError(f'there is nothing to report, since {cause}. Compile it with backend="cutlass".')
    if failure := next(filter(None, (graph.failure for graph in graphs)), None):
        raise UnsupportedError(f"the GEMMs of a graph could not be listed when it was compiled: {failure}")
    gemms = tuple(gemm for graph in graphs for gemm in graph.gemms)
    is_half = any(graph.has_half_inputs for graph in graphs) or any(gemm.a in ("bf16", "fp16") for gemm in gemms)
    return ModelReport(gemms, tuple(x for x in gemms if is_half and _is_wide(x)), len(found) - len(graphs))


def _is_wide(gemm: GemmReport) -> bool:
    """Outer products, as in rotary embeddings, need their precision and cost nothing."""
    return gemm.a in _WIDE and not re.fullmatch(r"[^x]+x[^x]+x1(x[^x]+)?", gemm.shape)


def _alike(gemms: Sequence[GemmReport]) -> list[list[GemmReport]]:
    groups = defaultdict(list)
    for gemm in gemms:
        groups[gemm._replace(layer="")].append(gemm)
    return list(groups.values())


def _row(group: Sequence[GemmReport]) -> tuple[str, ...]:
    gemm = group[0]
    ranking = gemm.winner, _time(gemm.winner_us), gemm.runner_up or "", _time(gemm.runner_up_us)
    return str(len(group)), gemm.layer, gemm.op, gemm.shape, f"{gemm.a} x {gemm.b} -> {gemm.out}", *ranking


def _time(us: float | None) -> str:
    return "" if us is None else f"{us:.1f}"


def _title(group: Sequence[GemmReport]) -> str:
    gemm, *others = group
    place = f" in {gemm.layer}" if gemm.layer else ""
    return f"{gemm.op} {gemm.shape}{place}" + (f" (and {len(others)} like it)" if others else "")
