"""Sections that time whole compiled functions: epilogues, linears that share an input, norms, and FP8 layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.autotune import timer
from cutlass_backend.bench import harness
from cutlass_backend.bench.harness import DEVICE, Timed, max_autotune, with_defaults, with_our_backend
from cutlass_backend.bench.report import (
    GATED_LINEARS,
    GELU_LINEARS,
    LARGEST_LINEARS,
    NORM_TOKENS,
    QKV_LINEARS,
    QKV_PARTS,
    RESIDUAL_LINEARS,
    Options,
    Report,
)
from cutlass_backend.bench.results import Figure
from cutlass_backend.eager import linear
from cutlass_backend.errors import MismatchError
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Problem
from cutlass_backend.spec.formats import INT4_GROUP_SIZE
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import quantize_

Function = Callable[..., Any]  # returns a matrix, or a tuple of them
COLUMNS = ("work", "size", "baselines' us", "ours us", "speed-up", "our kernels")
_FP8_ERROR = 0.05  # rounding normal activations to e4m3 costs about half of this
_NORM_EPSILON = 1e-5


class Implementation(NamedTuple):
    run: Function
    reference: Function | None = None  # what it computes, if that is not the comparison's function
    is_dense: bool = False  # whether it takes quantised weights dequantised


@dataclass(frozen=True)
class Comparison:
    """One row of a table: `function(x, *weights, *others)` under our backend, against some baselines.

    `x` is [M, K], and each weight is [width, K].
    """

    label: str
    problem: Problem
    function: Function
    baselines: dict[str, Implementation]
    widths: Sequence[int]
    others: Sequence[tuple[int, ...]] = ()  # their shapes
    weights: str | None = None  # as in `quantize_`
    activations: str | None = None
    factors: int = 1  # how many linears are multiplied together in the result, whose relative errors then add up

    def prepared(self, options: Options) -> Iterator[tuple[str, Implementation, torch.Tensor, list[torch.Tensor]]]:
        """Each implementation, ours last, with its name, its `x` and its other arguments."""
        torch.manual_seed(0)
        like: dict[str, Any] = {"device": DEVICE, "dtype": TORCH_DTYPES[options.dtype]}
        x = torch.randn(self.problem.m, self.problem.k, **like)
        layers = nn.ModuleList(nn.Linear(self.problem.k, width, bias=False, **like) for width in self.widths)
        for layer in layers.parameters():
            nn.init.normal_(layer, std=self.problem.k**-0.5)  # so that activation functions see their usual range
        if self.weights:
            quantize_(layers, self.weights, activations=self.activations)
        rest = [
            *(_frozen(layer.get_parameter("weight").clone()) for layer in layers),
            *(_frozen(torch.randn(size, **like)) for size in self.others),
        ]
        for name, each in [*self.baselines.items(), ("ours", Implementation(with_our_backend(self.function)))]:
            yield name, each, x, [_frozen(weight.to_dense()) for weight in rest] if each.is_dense else rest


@torch.no_grad()
def _compare(title: str, comparisons: Sequence[Comparison], options: Options) -> Report:
    report = Report(title, COLUMNS)
    for comparison in comparisons:
        options.announce(f"compiling {comparison.label} at {comparison.problem}")
        timed: Timed = {}
        for name, each, x, rest in comparison.prepared(options):
            _check(name, comparison, each, x, rest)
            timed[name] = partial(each.run, x), _copies(rest, len(x))
        add_row(report, comparison.label, str(comparison.problem), timed, options)
    return report


def add_row(report: Report, label: str, work: str, timed: Timed, options: Options) -> list[str]:
    """Times "ours" against the fastest of the other functions, all compiled already. Returns our launches in it."""
    with torch.compiler.set_stance("fail_on_recompile"):
        us = harness.median_us(timed, options)
    run, copies = timed["ours"]
    _, launches = our_launches(partial(run, *copies[0]))

    ours = us.pop("ours")
    baselines = ", ".join(f"{name} {time:.1f}" for name, time in us.items())
    kernels = ", ".join(name.removeprefix(NAME_PREFIX) for name in launches) or "none: ATen won"
    figure = Figure.against(us, ours, op=label, work=work, dtype=options.dtype, kernel=kernels)
    report.add([label, work, baselines, f"{ours:.1f}", f"{figure.speedup:.3f}", kernels], figure)
    return launches


def _check(
    name: str, comparison: Comparison, tested: Implementation, x: torch.Tensor, rest: list[torch.Tensor]
) -> None:
    """Compares the norm of each row's error, since implementations round their intermediates in different places."""
    wide = [each.to_dense(torch.float64) if isinstance(each, PackedWeight) else each.double() for each in rest]
    exact = _as_tuple((tested.reference or comparison.function)(x.double(), *wide))
    tested.run(x, *rest)  # compiles
    harness.poison_next(exact[0].shape, x.dtype)
    pairs = zip(_as_tuple(tested.run(x, *rest)), exact, strict=True)
    errors = torch.cat([(found - right).norm(dim=1) / right.norm(dim=1) for found, right in pairs])
    allowed = _FP8_ERROR if comparison.activations and not tested.is_dense else 2 * torch.finfo(x.dtype).eps
    if not (worst := float(errors.max())) <= comparison.factors * allowed:
        raise MismatchError(f"{name} has a relative error of {worst:.1e} in {comparison.label} at {comparison.problem}")


def _as_tuple(result: torch.Tensor | tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _copies(tensors: list[torch.Tensor], m: int) -> list[timer.Weight]:
    """The timer's copies of these tensors. A quantised weight is copied as its plain tensors, and then rebuilt."""
    plain = [part for x in tensors for part in (x.parts.values() if isinstance(x, PackedWeight) else [x])]

    def like(x: torch.Tensor, parts: Iterator[torch.Tensor]) -> torch.Tensor:
        if isinstance(x, PackedWeight):
            return PackedWeight({name: next(parts) for name in x.parts}, x.packing, x.dtype)
        return next(parts)

    return [[_frozen(like(x, parts)) for x in tensors] for parts in map(iter, timer.weight_copies(plain, m))]


def _frozen(x: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(x, requires_grad=False)


# Epilogues


def epilogues(options: Options) -> Report:
    return _compare('Epilogues, with backend="cutlass"', _epilogue_rows(options), options)


def _epilogue_rows(options: Options) -> list[Comparison]:
    rows = []
    for size in options.problems_or(GELU_LINEARS):
        baselines = {"max-autotune": Implementation(max_autotune(_gelu))}
        rows.append(Comparison("bias + GELU", size, _gelu, baselines, [size.n], [(size.n,)]))
    for size in options.problems_or(RESIDUAL_LINEARS):
        baselines = {"our plain GEMM": Implementation(lambda x, w, *_: linear(x, w), lambda x, w, *_: x @ w.t())}
        rows.append(Comparison("bias + residual", size, _residual, baselines, [size.n], [(size.n,), size[:2]]))
    return rows


def _gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def _residual(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight, bias) + residual


# Horizontal fusion: gate and up, and q, k and v


def gated(options: Options) -> Report:
    return _compare('Linears that share an input, with backend="cutlass"', _gated_rows(options), options)


def _gated_rows(options: Options) -> list[Comparison]:
    rows: list[Comparison] = []
    for problem in options.problems_or(GATED_LINEARS):
        rows += _dense_and_int4("gate and up", problem, _gated, _gate, [problem.n] * 2)
    for problem in options.problems_or(QKV_LINEARS):
        if widths := _qkv_widths(problem.n):
            rows += _dense_and_int4("q, k and v", problem, _qkv, _mix, widths)
    return rows


def _qkv_widths(n: int) -> list[int]:
    """Empty if N cannot be divided among them."""
    return [] if n % sum(QKV_PARTS) else [n // sum(QKV_PARTS) * part for part in QKV_PARTS]


def _dense_and_int4(
    label: str, problem: Problem, whole: Function, epilogue: Function, widths: list[int]
) -> Iterator[Comparison]:
    baselines = {"default": Implementation(with_defaults(whole)), "max-autotune": Implementation(max_autotune(whole))}
    yield Comparison(label, problem, whole, baselines, widths)
    if problem.k % INT4_GROUP_SIZE == 0:
        baselines = {"ours unfused": Implementation(_unfused(epilogue))}
        yield Comparison(f"{label}, int4", problem, whole, baselines, widths, weights="int4")


def _gated(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _gate(functional.linear(x, gate), functional.linear(x, up))


def _gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * up


def _qkv(x: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return _mix(*(functional.linear(x, weight) for weight in (q, k, v)))


def _mix(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """One small kernel reads all three, as in attention. As outputs of the graph, each would need a contiguous copy."""
    return (q.view(len(q), -1, k.shape[1]) + k[:, None] + v[:, None]).flatten(1)


def _unfused(epilogue: Function) -> Function:
    """Runs each linear eagerly, which for a quantised weight is one of our kernels, and compiles only the epilogue."""
    compiled = with_defaults(epilogue)
    return lambda x, *weights: compiled(*(functional.linear(x, weight) for weight in weights))


# A residual add and RMSNorm, with the linears that follow them


def norms(options: Options) -> Report:
    return _compare('A residual add, RMSNorm and linears, with backend="cutlass"', _norm_rows(options), options)


def _norm_rows(options: Options) -> list[Comparison]:
    def sizes(usual: Sequence[Problem]) -> Sequence[Problem]:
        return options.problems_or([usual[0]._replace(m=m) for m in NORM_TOKENS])

    rows: list[Comparison] = []
    for problem in sizes(QKV_LINEARS):
        if widths := _qkv_widths(problem.n):
            rows += _in_each_format("norm, q, k and v", problem, _normed_qkv, _qkv, widths, factors=1)
    for problem in sizes(GATED_LINEARS):
        rows += _in_each_format("norm, gate and up", problem, _normed_gated, _gated, [problem.n] * 2, factors=2)
    return rows


def _in_each_format(
    label: str, problem: Problem, whole: Function, linears: Function, widths: list[int], factors: int
) -> Iterator[Comparison]:
    others = [(problem.m, problem.k), (problem.k,)]  # the residual, and the norm's weight
    for name, weights, activations in [("", None, None), (", int4", "int4", None), (", W8A8 FP8", "fp8", "fp8")]:
        if weights != "int4" or problem.k % INT4_GROUP_SIZE == 0:
            baselines = {"unfused": Implementation(_norm_apart(linears))}
            yield Comparison(label + name, problem, whole, baselines, widths, others, weights, activations, factors)


def _add_and_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The normalised sum and the new residual, with the casts of transformers' RMSNorm."""
    residual = residual + x
    wide = residual.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _NORM_EPSILON)
    return weight * wide.to(x.dtype), residual


def _normed_qkv(x: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden, residual = _add_and_norm(x, *rest[-2:])
    return _qkv(hidden, *rest[:-2]), residual


def _normed_gated(x: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden, residual = _add_and_norm(x, *rest[-2:])
    return _gated(hidden, *rest[:-2]), residual


def _norm_apart(linears: Function) -> Function:
    """Compiles the norm with plain Inductor and the linears with our backend, so that nothing fuses across them."""
    norm, compiled = with_defaults(_add_and_norm), with_our_backend(linears)

    def both(x: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, residual = norm(x, *rest[-2:])
        return compiled(hidden, *rest[:-2]), residual

    return both


# A W8A8 layer in FP8, including the step that quantises its activations


def fp8_linear(options: Options) -> Report:
    title = f'FP8 weights and activations, with backend="cutlass", against {options.dtype}'
    report = _compare(title, _fp8_rows(options), options)
    report.summary.append(harness.describe_speedups("All shapes", report.speedups))
    return report


def _fp8_rows(options: Options) -> list[Comparison]:
    baselines = {"cuBLAS": Implementation(_linear, is_dense=True)}
    return [
        Comparison("FP8 linear", problem, _linear, baselines, [problem.n], weights="fp8", activations="fp8")
        for problem in options.problems_or(LARGEST_LINEARS)
    ]


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight)


# By section, for `--warm`.
COMPARISONS = {"fusion": _epilogue_rows, "gated": _gated_rows, "norms": _norm_rows, "fp8-linear": _fp8_rows}
