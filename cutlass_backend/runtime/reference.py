"""What a spec means, in torch, and whether a result agrees with it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from cutlass_backend.errors import MismatchError
from cutlass_backend.runtime import quantized, sparse
from cutlass_backend.spec import Call, Constant, Epilogue, GemmSpec, Input


def _as_numbers(compare: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, y: compare(x, y).to(x.dtype)


FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "relu", "sigmoid", "tanh")},
    **{name: getattr(torch, name) for name in ("erf", "exp", "log", "sqrt", "rsqrt")},
    **{name: _as_numbers(getattr(torch, name)) for name in ("lt", "le", "eq", "ne")},
    "min": torch.minimum,
    "max": torch.maximum,
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "to_bf16": lambda x: x.bfloat16().to(x.dtype),
    "to_fp16": lambda x: x.half().to(x.dtype),
}
_SAMPLED_LINES = 256


def dense_weight(spec: GemmSpec, k: int, b: torch.Tensor, *sides: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The [K, N] matrix that `b` and its scales, zeros or metadata stand for."""
    if spec.weights:
        return quantized.dequantize(spec.weights, k, b, *sides, dtype=dtype)
    if spec.sparse:
        b = sparse.decompress(b.t(), sparse.positions_in(spec, sides[0], b.shape[1], k), k).t()
    return b.to(dtype)


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    return FUNCTIONS[activation](x) if activation else x


def evaluate(epilogue: Epilogue, acc: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Computes in the dtype of `acc`."""
    match epilogue:
        case Constant(value):
            return acc.new_full((), value)
        case Input(index):
            return inputs[index].to(acc.dtype)
        case Call(function, operands):
            return FUNCTIONS[function](*(evaluate(operand, acc, inputs) for operand in operands))
    return acc


class Reference:
    """A float64 result, over a grid of rows and columns that includes the edges when the problem is large."""

    def __init__(self, spec: GemmSpec, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor) -> None:
        m, n = a.shape[0], b.shape[1]
        self._rows, self._cols = _sample(m, a.device)[:, None], _sample(n, a.device)
        sides, inputs = inputs[: spec.side_operands], inputs[spec.side_operands :]
        k, b = a.shape[1], b[:, self._cols]
        if spec.weights:
            b = quantized.dequantize(spec.weights, k, b, *(x[..., self._cols] for x in sides), dtype=torch.float64)
        elif spec.sparse:
            b = sparse.decompress(b.t(), sparse.positions_in(spec, sides[0], n, k)[self._cols], k).t()
        self._least_eps = 2**-7 if spec.fast_accumulation else 0
        acc = a[self._rows[:, 0]].double() @ b.double()
        self._expected = evaluate(spec.epilogue, acc, [x.expand(m, n)[self._rows, self._cols] for x in inputs])

    def check(self, name: str, out: torch.Tensor) -> None:
        """Raises MismatchError. Allows a few roundings, since peers round partial sums too."""
        precision = torch.finfo(out.dtype)
        size = self._expected.abs()
        allowed = 4 * max(precision.eps, self._least_eps) * (size + size.mean()) + precision.tiny
        wrong = ~((out[self._rows, self._cols] - self._expected).abs() <= allowed)
        wrong &= size + allowed < precision.max  # where the output may overflow, any answer passes
        if count := int(wrong.sum()):
            raise MismatchError(f"{name} got {count} of {wrong.numel()} checked values wrong")


def _sample(extent: int, device: torch.device) -> torch.Tensor:
    return torch.linspace(0, extent - 1, min(extent, _SAMPLED_LINES), dtype=torch.float64, device=device).round().long()


def check_model(ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """Our relative error and eager's. Raises MismatchError if ours is clearly the larger."""
    our_error, eager_error = (float((x.double() - exact).norm() / exact.norm()) for x in (ours, eager))
    if not our_error <= 1.5 * eager_error:
        raise MismatchError(f"the compiled model's error is {our_error:.1e}, where eager's is {eager_error:.1e}")
    return our_error, eager_error
