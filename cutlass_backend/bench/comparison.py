"""Compares whole compiled functions, each of some activations and some layers' weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from cutlass_backend.autotune import timer
from cutlass_backend.bench.harness import DEVICE, median_us, poison_next
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure
from cutlass_backend.errors import MismatchError
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Problem
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.quantize import quantize_

Function = Callable[..., torch.Tensor]
_FP8_ERROR = 0.05  # rounding normal activations to e4m3 costs about half of this


class Contender(NamedTuple):
    run: Function
    meaning: Function | None = None  # if it is not the comparison's own
    is_dense: bool = False  # whether it takes quantised weights dequantised


@dataclass(frozen=True)
class Comparison:
    """`meaning(x, *weights, *others)`, where `x` is [M, K] and each weight is [width, K]."""

    label: str
    problem: Problem
    meaning: Function
    ours: Function
    rivals: dict[str, Contender]
    widths: Sequence[int]
    others: Sequence[tuple[int, ...]] = ()  # their shapes
    weights: str | None = None  # as in `quantize_`
    activations: str | None = None

    def prepared(self, options: Options) -> Iterator[tuple[str, Contender, torch.Tensor, list[torch.Tensor]]]:
        """Each contender, ours last, with its arguments."""
        torch.manual_seed(0)
        like: dict[str, Any] = {"device": DEVICE, "dtype": TORCH_DTYPES[options.dtype]}
        x = torch.randn(self.problem.m, self.problem.k, **like)
        layers = nn.ModuleList(nn.Linear(self.problem.k, width, bias=False, **like) for width in self.widths)
        for layer in layers.parameters():
            nn.init.normal_(layer, std=self.problem.k**-0.5)  # so that activation functions see their usual range
        if self.weights:
            quantize_(layers, self.weights, activations=self.activations)
        rest = [
            *layers.requires_grad_(False).parameters(),
            *(_frozen(torch.randn(size, **like)) for size in self.others),
        ]
        for name, contender in [*self.rivals.items(), ("ours", Contender(self.ours))]:
            yield name, contender, x, [_frozen(each.to_dense()) for each in rest] if contender.is_dense else rest


@torch.no_grad()
def compare(title: str, comparisons: Sequence[Comparison], options: Options) -> Report:
    """Each speed-up is over that row's fastest rival."""
    report = Report(title, ["work", "M x N x K", "rivals' us", "ours us", "speed-up", "our kernels"])
    for comparison in comparisons:
        options.announce(f"compiling {comparison.label} at {comparison.problem}")
        entrants: dict[str, timer.Entrant] = {}
        for name, contender, x, rest in comparison.prepared(options):
            _check(name, comparison, contender, x, rest)
            entrants[name] = partial(contender.run, x), _copies(rest, len(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            us = median_us(entrants, options)
        run, copies = entrants["ours"]
        _, launches = our_launches(partial(run, *copies[0]))

        ours = us.pop("ours")
        rivals = ", ".join(f"{name} {time:.1f}" for name, time in us.items())
        kernels = ", ".join(name.removeprefix(NAME_PREFIX) for name in launches) or "none: ATen won"
        label, problem = comparison.label, str(comparison.problem)
        figure = Figure.against(us, ours, op=label, work=problem, dtype=options.dtype, kernel=kernels)
        report.add([label, problem, rivals, f"{ours:.1f}", f"{figure.speedup:.3f}", kernels], figure)
    return report


def _check(name: str, comparison: Comparison, contender: Contender, x: torch.Tensor, rest: list[torch.Tensor]) -> None:
    """Row by row, in norm, since contenders round their intermediates in different places."""
    wide = [each.to_dense(torch.float64) if isinstance(each, CompressedWeight) else each.double() for each in rest]
    exact = (contender.meaning or comparison.meaning)(x.double(), *wide)
    contender.run(x, *rest)  # compiles
    poison_next(exact.shape, x.dtype)
    errors = (contender.run(x, *rest) - exact).norm(dim=1) / exact.norm(dim=1)
    allowed = _FP8_ERROR if comparison.activations and not contender.is_dense else 2 * torch.finfo(x.dtype).eps
    if not (worst := float(errors.max())) <= allowed:
        raise MismatchError(f"{name} has a relative error of {worst:.1e} in {comparison.label} at {comparison.problem}")


def _copies(tensors: list[torch.Tensor], m: int) -> list[timer.Weight]:
    """Quantised weights are copied part by part."""
    plain = [part for x in tensors for part in (x.parts.values() if isinstance(x, CompressedWeight) else [x])]

    def like(x: torch.Tensor, parts: Iterator[torch.Tensor]) -> torch.Tensor:
        if isinstance(x, CompressedWeight):
            return type(x)({name: next(parts) for name in x.parts}, x.packing, x.dtype)
        return next(parts)

    return [[_frozen(like(x, parts)) for x in tensors] for parts in map(iter, timer.weight_copies(plain, m))]


def _frozen(x: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(x, requires_grad=False)
