"""Linears that share their input, through torch.compile: gate and up, and q, k and v."""

import torch
from torch.nn import functional

from cutlass_backend.bench.comparison import Comparison, Contender, Function, compare
from cutlass_backend.bench.harness import compiled, with_defaults, with_our_backend
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.shapes import GATED_LINEARS, QKV_LINEARS, QKV_PARTS
from cutlass_backend.spec.weights import INT4_GROUP_SIZE


def comparisons(options: Options) -> list[Comparison]:
    """An int4 weight's own eager path gives our kernels, unfused."""
    gated = [("gate and up", x, _gated, _unfused_gated(), [x.n] * 2) for x in options.problems_or(GATED_LINEARS)]
    whole = sum(QKV_PARTS)
    qkv = [
        ("q, k and v", x, _qkv, _qkv, [x.n // whole * part for part in QKV_PARTS])
        for x in options.problems_or(QKV_LINEARS)
        if x.n % whole == 0
    ]
    dense, int4 = [], []
    for label, problem, meaning, unfused, widths in [*gated, *qkv]:
        inductor = {"default": with_defaults(meaning), "max-autotune": compiled(meaning, "ATEN,TRITON")}
        rivals = {name: Contender(run) for name, run in inductor.items()}
        dense.append(Comparison(label, problem, meaning, with_our_backend(meaning), rivals, widths))
        if problem.k % INT4_GROUP_SIZE == 0:
            ours, rivals = with_our_backend(meaning), {"ours unfused": Contender(unfused)}
            int4.append(Comparison(f"{label}, int4", problem, meaning, ours, rivals, widths, weights="int4"))
    return dense + int4


def run(options: Options) -> Report:
    report, _ = compare('Linears that share an input, with backend="cutlass"', comparisons(options), options)
    return report


def _gated(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def _unfused_gated() -> Function:
    tail = with_defaults(lambda gate, up: functional.silu(gate) * up)
    return lambda x, gate, up: tail(functional.linear(x, gate), functional.linear(x, up))


def _qkv(x: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    return [functional.linear(x, weight) for weight in (q, k, v)]
