"""Linears that share their input, through torch.compile: gate and up, and q, k and v."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from cutlass_backend.bench.comparison import Comparison, Contender, Function, compare
from cutlass_backend.bench.harness import compiled, with_defaults, with_our_backend
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.shapes import GATED_LINEARS, QKV_LINEARS, QKV_PARTS
from cutlass_backend.spec import Problem
from cutlass_backend.spec.formats import INT4_GROUP_SIZE


def comparisons(options: Options) -> list[Comparison]:
    rows: list[Comparison] = []
    for problem in options.problems_or(GATED_LINEARS):
        rows += _dense_and_int4("gate and up", problem, _gated, _gate, [problem.n] * 2)
    for problem in options.problems_or(QKV_LINEARS):
        if problem.n % sum(QKV_PARTS) == 0:
            widths = [problem.n // sum(QKV_PARTS) * part for part in QKV_PARTS]
            rows += _dense_and_int4("q, k and v", problem, _qkv, _mix, widths)
    return rows


def _dense_and_int4(
    label: str, problem: Problem, whole: Function, tail: Function, widths: list[int]
) -> Iterator[Comparison]:
    rivals = {"default": Contender(with_defaults(whole)), "max-autotune": Contender(compiled(whole, "ATEN,TRITON"))}
    yield Comparison(label, problem, whole, with_our_backend(whole), rivals, widths)
    if problem.k % INT4_GROUP_SIZE == 0:
        rivals = {"ours unfused": Contender(_unfused(tail))}
        yield Comparison(f"{label}, int4", problem, whole, with_our_backend(whole), rivals, widths, weights="int4")


def run(options: Options) -> Report:
    return compare('Linears that share an input, with backend="cutlass"', comparisons(options), options)


def _gated(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _gate(functional.linear(x, gate), functional.linear(x, up))


def _gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * up


def _qkv(x: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return _mix(*(functional.linear(x, weight) for weight in (q, k, v)))


def _mix(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """One small kernel reads all three, as in attention. A graph's own outputs would each need a dense tensor."""
    return (q.view(len(q), -1, k.shape[1]) + k[:, None] + v[:, None]).flatten(1)


def _unfused(tail: Function) -> Function:
    """Eager products by a quantised weight run on our kernels, one at a time."""
    compiled_tail = with_defaults(tail)
    return lambda x, *weights: compiled_tail(*(functional.linear(x, weight) for weight in weights))
