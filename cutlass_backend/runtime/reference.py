"""A spec's result in float64, and whether another agrees with it."""

from typing import NamedTuple

import torch

from cutlass_backend.errors import MismatchError
from cutlass_backend.runtime import bounds, sparse
from cutlass_backend.runtime.bounds import Bounds
from cutlass_backend.runtime.evaluation import FUNCTIONS, dense_weight, evaluate, fold
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.runtime.parts import Part, n_of, parts_of, stores_in
from cutlass_backend.spec import Accumulator, Call, Constant, Epilogue, GemmSpec, Input, SpecialType, Store
from cutlass_backend.spec.accuracy import slack_in_sums

_UNLIKELY = -12345


def run(spec: GemmSpec, a: torch.Tensor, *after_a: torch.Tensor, out: torch.Tensor) -> None:
    """As a kernel would, but in float64."""
    for part in parts_of(spec, after_a, out.shape[-1]):
        sums = [a.double() @ dense_weight(spec, a.shape[-1], *weight, dtype=torch.float64) for weight in part.weights]
        out[..., part.columns] = evaluate(spec.epilogue, sums, [*part.inputs, *part.stores])


class Reference:
    """The results that are right, on a grid of at most `lines` rows and columns that includes each part's edges.

    Unless it is `strict`, it allows the further roundings of other libraries' kernels. Any `slack` takes the place of
    `slack_in_sums`, for operands that are known to lose less.
    """

    def __init__(
        self,
        spec: GemmSpec,
        a: torch.Tensor,
        *after_a: torch.Tensor,
        strict: bool = False,
        lines: int = 256,
        slack: float = 0,
    ) -> None:
        self._spec, self._k, self._lines = spec, a.shape[-1], lines
        self._roundings = 0 if strict else 4
        eps = torch.finfo(torch_dtype(spec.dtype)).eps
        self._slack = (slack or slack_in_sums(spec, self._k)) + self._roundings * eps
        self._stores = stores_in(spec, after_a)
        self._rows: tuple[torch.Tensor, ...] = (_sample(a.shape[-2], lines, a.device),)
        self._batches: tuple[torch.Tensor, ...] = ()
        if spec.batched:
            self._batches = (_sample(a.shape[0], max(2, lines // 64), a.device),)
            self._rows = self._batches[0][:, None], *self._rows
        self._shape, self._a = a.shape[:-1], a[self._rows].double()
        self._grids: list[_Grid] = []
        for part in parts_of(spec, after_a, n_of(spec, after_a[0].shape[-1])):
            self._add_grids(part)
        del self._a

    def _add_grids(self, part: Part[torch.Tensor]) -> None:
        width = part.columns.stop - part.columns.start
        columns = _sample(width, self._lines, self._a.device)
        rows = [index[..., None] for index in self._rows]
        places = (*rows, columns + part.columns.start)
        weights = [self._weight(columns, *weight) for weight in part.weights]
        if self._spec.out_dtype is SpecialType.INT32:
            exact = self._a @ weights[0]
            self._grids.append(_Grid(None, places, Bounds(exact, exact, exact.isnan())))
            return
        sums = [self._sums(weight) for weight in weights]

        def visit(node: Epilogue, *operands: Bounds) -> Bounds:
            match node:
                case Accumulator(index):
                    return sums[index]
                case Constant(value):
                    return Bounds.around(self._a.new_full([1] * self._a.dim(), value))
                case Input(index):
                    return Bounds.around(part.inputs[index].expand(*self._shape, width)[(*rows, columns)].double())
                case Call(function):
                    return bounds.apply(function, FUNCTIONS[function], operands)
                case Store(index, dtype):
                    self._grids.append(_Grid(index, places, operands[0].rounded(torch_dtype(dtype), self._roundings)))
            return operands[0]

        result = fold(self._spec.epilogue, visit)
        self._grids.append(_Grid(None, places, result.rounded(torch_dtype(self._spec.out_dtype), self._roundings)))

    def _weight(self, columns: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> torch.Tensor:
        spec, k = self._spec, self._k
        if spec.sparse:
            positions = sparse.positions_in(spec, sides[0], b.shape[1], k)
            return sparse.decompress(b[:, columns].t(), positions[columns], k).t().double()
        b = b.expand(self._shape[0], -1, -1)[self._batches] if self._batches else b
        return dense_weight(spec, k, *(x[..., columns] for x in (b, *sides)), dtype=torch.float64)

    def _sums(self, b: torch.Tensor) -> Bounds:
        sums = self._a @ b
        return Bounds.around(sums, self._slack * (sums.abs() + (self._a.square() @ b.square()).sqrt()))

    def poison(self, out: torch.Tensor) -> None:
        """Fills the output and the stored matrices with values that will not pass, even where NaN is right."""
        for x in (out, *self._stores):
            x.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).min)
        for store, places, allowed in self._grids:
            x = out if store is None else self._stores[store]
            x[places] = x[places].masked_fill(allowed.may_be_nan, _UNLIKELY)

    def check(self, name: str, out: torch.Tensor) -> None:
        """Raises MismatchError. Also checks the stored matrices that were among the operands."""
        for store, places, allowed in self._grids:
            found = (out if store is None else self._stores[store])[places]
            wrong = ~allowed.hold(found.double())
            if count := int(wrong.sum()):
                first = tuple(wrong.nonzero()[0])
                place = [int(index.expand_as(wrong)[first]) for index in places]
                low, high = (float(x.expand_as(wrong)[first]) for x in (allowed.low, allowed.high))
                matrix = "out" if store is None else f"store{store}"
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
