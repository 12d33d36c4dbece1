"""Interval arithmetic: every value that a right kernel may hold at some step of its epilogue.

A tolerance on the result cannot serve every expression, since a comparison or a quotient turns the least error in
a sum into any error at all. standalone/runner/bounds.h does the same in C++.
"""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import NamedTuple

import torch

_HUGE = torch.finfo(torch.float32).max
_FLUSHED = 2.0**-118  # smaller values may become zero, as may a product with one that did
# Between these points a function is monotonic in each operand.
_TURNS = {
    **dict.fromkeys(["mul", "abs", "log", "sqrt"], (0.0,)),
    **dict.fromkeys(["div", "rsqrt"], (0.0, -0.0)),
    "gelu": (-_HUGE, -0.7517915),
    "gelu_tanh": (-_HUGE, -0.7524614),
    "silu": (-_HUGE, -1.2784645),
}
# Approximations err by a share of their result; some also by a constant, or by a share of their operand.
_APPROXIMATE = {"div", "sqrt", "rsqrt", "exp", "log", "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_tanh"}
_OF_RESULT = 2.0**-15
_CONSTANT = dict.fromkeys(["log", "tanh", "erf"], 2.0**-21)
_OF_OPERAND = dict.fromkeys(["gelu", "gelu_tanh"], 2.0**-18)


class Bounds(NamedTuple):
    """Where only NaN is right, `low` and `high` are NaN."""

    low: torch.Tensor
    high: torch.Tensor
    may_be_nan: torch.Tensor

    @staticmethod
    def around(values: torch.Tensor, error: torch.Tensor | float = 0.0) -> "Bounds":
        """What fp32 may make of float64 values."""
        return _hull(values[None], error)

    def rounded(self, dtype: torch.dtype, roundings: int = 0) -> "Bounds":
        """To the nearest of `dtype`, after as many more roundings in any direction."""
        share = roundings * torch.finfo(dtype).eps
        low, high = (x * (1 + side * share * x.sign()) for x, side in ((self.low, -1), (self.high, 1)))
        return Bounds(low.to(dtype).double(), high.to(dtype).double(), self.may_be_nan)

    def hold(self, values: torch.Tensor) -> torch.Tensor:
        return ((self.low <= values) & (values <= self.high)) | (self.may_be_nan & values.isnan())


def apply(name: str, function: Callable[..., torch.Tensor], operands: Sequence[Bounds]) -> Bounds:
    """Tries every combination of the points at which the result can be least, greatest or NaN."""
    turns: list[Sequence[torch.Tensor | float]] = [_TURNS.get(name, ())] * len(operands)
    if name in ("eq", "ne"):
        turns = [[other.low] for other in reversed(operands)]
    elif name == "where":
        turns[0] = [0.0]
    points = [_points(x, own) for x, own in zip(operands, turns, strict=True)]
    # Each operand's points get a dimension of their own.
    points = [x[(slice(None), *[None] * (len(points) - 1))].movedim(0, index) for index, x in enumerate(points)]
    values = function(*points).flatten(0, len(points) - 1)
    if name not in _APPROXIMATE:
        return _hull(values, 0.0)
    error = _OF_RESULT * values.abs() + _CONSTANT.get(name, 0)
    return _hull(values, error + _OF_OPERAND[name] * points[0].abs() if name in _OF_OPERAND else error)


def _points(x: Bounds, turns: Sequence[torch.Tensor | float]) -> torch.Tensor:
    inside = (torch.where((x.low <= turn) & (turn <= x.high), turn, x.low) for turn in turns)
    return torch.stack(torch.broadcast_tensors(x.low, x.high, torch.where(x.may_be_nan, nan, x.low), *inside))


def _hull(values: torch.Tensor, error: torch.Tensor | float) -> Bounds:
    """Over the first dimension. Rounding outwards keeps exact values exact, and allows for fused multiply-adds."""
    is_nan = values.isnan()
    error = torch.where(values.isfinite(), error, values.new_zeros(()))
    low = _round_down((values - error).masked_fill(is_nan, inf).amin(0))
    high = -_round_down((-values - error).masked_fill(is_nan, inf).amin(0))
    is_empty = is_nan.all(0)
    return Bounds(low.masked_fill(is_empty, nan), high.masked_fill(is_empty, nan), is_nan.any(0))


def _round_down(x: torch.Tensor) -> torch.Tensor:
    nearest = x.float()
    below = torch.where(nearest > x, nearest.nextafter(nearest.new_full((), -inf)), nearest).double()
    return below.masked_fill((below > 0) & (below < _FLUSHED), 0)
