"""A spec's result in float64, and whether a kernel's result agrees with it.

One tolerance cannot serve every epilogue, since a comparison or a division can turn the least error in the accumulator
into any error at all. So each step carries an interval of valid values. standalone/runner/bounds.h is the C++ twin.
"""

from collections.abc import Sequence
from math import inf, nan
from typing import NamedTuple

import torch

from cutlass_backend.errors import MismatchError
from cutlass_backend.runtime import compressed, grouped
from cutlass_backend.runtime.evaluation import (
    TORCH_FUNCTIONS,
    block_scaled,
    dense_weight,
    evaluate,
    fold,
    prologue_result,
    rows_of_input,
)
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Accumulator, Call, Constant, Epilogue, GemmSpec, Input, SpecialType, Store
from cutlass_backend.spec.formats import SCALE_BLOCK
from cutlass_backend.spec.functions import FUNCTIONS
from cutlass_backend.spec.method import accumulator_tolerance
from cutlass_backend.spec.tensors import Part, n_of, parts_of, prologue_operands_in, stores_in

_FLUSHED = 2.0**-118  # smaller values may become zero, as may a product with one that did
_UNLIKELY = -12345


class Bounds(NamedTuple):
    """An interval of valid values for each element. Where only NaN is valid, `low` and `high` are NaN."""

    low: torch.Tensor
    high: torch.Tensor
    may_be_nan: torch.Tensor

    @staticmethod
    def around(values: torch.Tensor, error: torch.Tensor | float = 0.0) -> "Bounds":
        """The bounds of float64 values once they are computed in fp32."""
        return _hull(values[None], error)

    def rounded(self, dtype: torch.dtype, roundings: int = 0) -> "Bounds":
        """The bounds after rounding to `dtype`, and after that many more roundings in any direction."""
        share = roundings * torch.finfo(dtype).eps
        low, high = (x * (1 + side * share * x.sign()) for x, side in ((self.low, -1), (self.high, 1)))
        return Bounds(low.to(dtype).double(), high.to(dtype).double(), self.may_be_nan)

    def hold(self, values: torch.Tensor) -> torch.Tensor:
        return ((self.low <= values) & (values <= self.high)) | (self.may_be_nan & values.isnan())


def bounds_of(name: str, operands: Sequence[Bounds]) -> Bounds:
    """A function's bounds, from every combination of points at which its result can be least, greatest or NaN."""
    turns: list[Sequence[torch.Tensor | float]] = [FUNCTIONS[name].turning_points] * len(operands)
    if name in ("eq", "ne"):
        turns = [[other.low] for other in reversed(operands)]
    elif name == "where":
        turns[0] = [0.0]
    points = [_points(x, own) for x, own in zip(operands, turns, strict=True)]
    # Each operand's points get a dimension of their own.
    points = [x[(slice(None), *[None] * (len(points) - 1))].movedim(0, index) for index, x in enumerate(points)]
    values = TORCH_FUNCTIONS[name](*points).flatten(0, len(points) - 1)
    of_result, constant, of_operand = FUNCTIONS[name].tolerance
    error = of_result * values.abs() + constant
    return _hull(values, error + of_operand * points[0].abs() if of_operand else error)


def _points(x: Bounds, turns: Sequence[torch.Tensor | float]) -> torch.Tensor:
    inside = (torch.where((x.low <= turn) & (turn <= x.high), turn, x.low) for turn in turns)
    return torch.stack(torch.broadcast_tensors(x.low, x.high, torch.where(x.may_be_nan, nan, x.low), *inside))


def _hull(values: torch.Tensor, error: torch.Tensor | float) -> Bounds:
    """Bounds over the first dimension. Rounding outwards keeps exact values exact, and allows for FMAs."""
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


def run(spec: GemmSpec, a: torch.Tensor, *after_a: torch.Tensor, out: torch.Tensor) -> None:
    """Computes a spec into `out` as a kernel would, but in float64."""
    a, total = prologue_result(spec, a, prologue_operands_in(spec, after_a), torch.float64)
    if total is not None:
        after_a[-1].copy_(total)
    for part in parts_of(spec, after_a, out.shape[-1]):
        if part.offsets is not None:
            written = slice(int(grouped.ends_of(part.offsets, len(out))[-1]) if spec.grouped else None)
            out[written] = grouped.compute(spec, a, part, torch.float64)[written]
            return
        rows = a.double() if part.a_scales is None else block_scaled(a, part.a_scales, 1, torch.float64)
        accumulators = [rows @ dense_weight(spec, a.shape[-1], *weight, dtype=torch.float64) for weight in part.weights]
        out[..., part.columns] = evaluate(spec.epilogue, accumulators, [*part.inputs, *part.stores])


class Reference:
    """The valid results on a grid of at most `grid` rows and columns, which includes the edges of each weight.

    Unless it is `strict`, it allows the further roundings of other libraries' kernels. Any `slack` takes the place of
    `accumulator_tolerance`, for operands that are known to lose less.
    """

    def __init__(
        self,
        spec: GemmSpec,
        a: torch.Tensor,
        *after_a: torch.Tensor,
        strict: bool = False,
        grid: int = 256,
        slack: float = 0,
    ) -> None:
        self._spec, self._k, self._grid = spec, a.shape[-1], grid
        self._roundings = 0 if strict else 4
        eps = torch.finfo(torch_dtype(spec.dtype)).eps
        self._slack = (slack or accumulator_tolerance(spec, self._k)) + self._roundings * eps
        self._stores = stores_in(spec, after_a)
        parts = list(parts_of(spec, after_a, n_of(spec, after_a[0].shape[-1])))
        self._batches: tuple[torch.Tensor, ...] = ()
        self._groups: torch.Tensor | None = None  # of each sampled row
        self._shape = a.shape[:-1]
        a, total = prologue_result(spec, a, prologue_operands_in(spec, after_a), torch.float64)
        self._sample_rows(a, parts[0])
        self._grids: list[_Grid] = []
        if total is not None:
            places = self._rows[0][:, None], _sample(self._k, grid, a.device)
            exact = total[places].double()
            self._grids.append(_Grid(0, places, Bounds(exact, exact, exact.isnan())))
        for part in parts:
            self._add_grids(part)
        del self._a

    def _sample_rows(self, a: torch.Tensor, part: Part[torch.Tensor]) -> None:
        spec, m = self._spec, a.shape[-2] if part.indices is None else part.indices.numel()
        ends = None if part.offsets is None else grouped.ends_of(part.offsets, self._k if spec.grouped_k else m)
        rows = _sample(int(ends[-1]) if ends is not None and spec.grouped else m, self._grid, a.device)
        self._rows: tuple[torch.Tensor, ...] = (rows,)
        if spec.batched or spec.grouped_k:
            self._batches = (_sample(len(a if ends is None else ends), max(2, self._grid // 64), a.device),)
            self._rows = self._batches[0][:, None], rows
        self._sources = self._rows if part.indices is None else (grouped.sources_of(part.indices, len(a))[rows],)
        if ends is not None and spec.grouped_k:
            self._a = a[rows].double() * (grouped.groups_of(ends, self._k) == self._batches[0][:, None, None])
            return
        self._a = a[self._sources].double()
        if part.a_scales is not None:
            self._a = block_scaled(self._a, part.a_scales[self._sources], 1, torch.float64)
        if ends is not None:
            self._groups = grouped.groups_of(ends, m)[rows]

    def _add_grids(self, part: Part[torch.Tensor]) -> None:
        width = part.columns.stop - part.columns.start
        columns = _sample(width, self._grid, self._a.device)
        rows = [index[..., None] for index in self._rows]
        places = (*rows, columns + part.columns.start)
        if self._spec.out_dtype is SpecialType.INT32:
            exact = self._a @ self._weight(columns, *part.weights[0])
            self._grids.append(_Grid(None, places, Bounds(exact, exact, exact.isnan())))
            return
        accumulators = [self._accumulator(columns, weight) for weight in part.weights]

        def visit(node: Epilogue, *operands: Bounds) -> Bounds:
            match node:
                case Accumulator(index):
                    return accumulators[index]
                case Constant(value):
                    return Bounds.around(self._a.new_full([1] * self._a.dim(), value))
                case Input(index, broadcast) if self._groups is not None:
                    x = part.inputs[index]
                    x = x[self._sources] if broadcast.varies[0] else grouped.of_rows(x, self._groups)
                    return Bounds.around(x.expand(len(self._a), width)[:, columns].double())
                case Input(index, broadcast) if broadcast.is_partial:
                    x = rows_of_input(broadcast, part.inputs[index], self._rows[0], self._shape[0])
                    return Bounds.around(x[:, columns].double())
                case Input(index):
                    return Bounds.around(part.inputs[index].expand(*self._shape, width)[(*rows, columns)].double())
                case Call(function):
                    return bounds_of(function, operands)
                case Store(index, dtype):
                    self._grids.append(_Grid(index, places, operands[0].rounded(torch_dtype(dtype), self._roundings)))
            return operands[0]

        result = fold(self._spec.epilogue, visit)
        self._grids.append(_Grid(None, places, result.rounded(torch_dtype(self._spec.out_dtype), self._roundings)))

    def _weight(self, columns: torch.Tensor, b: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        spec, k = self._spec, self._k
        if spec.sparse:
            positions = compressed.positions_in(spec, extras[0], b.shape[1], k)
            return compressed.decompress(b[:, columns].t(), positions[columns], k).t().double()
        if spec.block_scaled:
            return block_scaled(b[:, columns], extras[0][:, columns // SCALE_BLOCK], 0, torch.float64)
        b = b.expand(self._shape[0], -1, -1)[self._batches] if spec.batched else b
        return dense_weight(spec, k, *(x[..., columns] for x in (b, *extras)), dtype=torch.float64)

    def _accumulator(self, columns: torch.Tensor, weight: Sequence[torch.Tensor]) -> Bounds:
        def products(a: torch.Tensor, own: Sequence[torch.Tensor]) -> torch.Tensor:
            b = self._weight(columns, *own)
            return torch.stack([a @ b, a.square() @ b.square()])

        if self._groups is None:
            sums, squares = products(self._a, weight)
        else:
            groups, counts = (x.tolist() for x in self._groups.unique_consecutive(return_counts=True))
            runs = zip(self._a.split(counts or [0]), groups or [0], strict=True)
            sums, squares = torch.cat([products(a, [x[group] for x in weight]) for a, group in runs], 1)
        return Bounds.around(sums, self._slack * (sums.abs() + squares.sqrt()))

    def poison(self, out: torch.Tensor) -> None:
        """Fills the output and the stored matrices with values that will not pass, even where NaN is right."""
        for x in (out, *self._stores):
            x.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).min)
        for store, places, allowed in self._grids:
            x = out if store is None else self._stores[store]
            x[places] = x[places].masked_fill(allowed.may_be_nan, _UNLIKELY)

    def check(self, name: str, out: torch.Tensor) -> None:
        """Raises MismatchError if the output, or a matrix that the epilogue stores, has an invalid value."""
        for store, places, allowed in self._grids:
            found = (out if store is None else self._stores[store])[places]
            wrong = ~allowed.hold(found.double())
            if count := int(wrong.sum()):
                first = tuple(wrong.nonzero()[0])
                place = [int(index.expand_as(wrong)[first]) for index in places]
                low, high = (float(x.expand_as(wrong)[first]) for x in (allowed.low, allowed.high))
                matrix = "out" if store is None else "sum" if self._spec.prologue else f"store{store}"
                raise MismatchError(
                    f"{name} got {count} of {wrong.numel()} checked values wrong: "
                    f"{matrix}{place} is {found[first]:.10g}, not {low:.10g} to {high:.10g}"
                )


class _Grid(NamedTuple):
    store: int | None  # or the output
    places: tuple[torch.Tensor, ...]
    allowed: Bounds


def _sample(extent: int, most: int, device: torch.device) -> torch.Tensor:
    return torch.linspace(0, extent - 1, min(extent, most), dtype=torch.float64, device=device).round().long()
