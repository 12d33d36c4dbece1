"""Functions whose operands are empty, alias each other or were only just written. The CPU runs them too."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.gpu.checks import assert_close_in_norm, ours_alone


class Awkward(NamedTuple):
    function: Callable
    sizes: list[tuple[int, ...]]
    launches: int | None = 1  # None where Inductor's own passes decide


def _residual_in_place(x, w):
    return x.add_(x @ w).clone()


def _after_a_step(x, w, gradient):
    return functional.linear(x, w.sub_(gradient, alpha=0.5))


_X, _W = (128, 256), (128, 256)
EMPTY = {
    "no rows": Awkward(lambda a, b: a @ b, [(0, 30), (30, 40)], 0),
    "no rows, with a bias": Awkward(lambda a, b, c: torch.addmm(c, a, b), [(0, 30), (30, 40), (40,)], 0),
    "no columns": Awkward(lambda a, b: a @ b, [(64, 32), (32, 0)], 0),
    "no terms": Awkward(lambda a, b: a @ b, [(64, 0), (0, 128)], 0),
    "no terms, with a bias": Awkward(lambda a, b, c: torch.addmm(c, a, b), [(64, 0), (0, 128), (128,)], 0),
    "no terms, with an epilogue": Awkward(lambda a, b, c: (a @ b + c).sigmoid(), [(64, 0), (0, 128), (128,)], 0),
}
ALIASED = {
    "a gram matrix": Awkward(lambda x: x @ x.T, [_X]),
    "overlapping rows": Awkward(lambda x: x[:96] @ x[32:].T, [_X]),
    "a residual that is the input": Awkward(lambda x, w: (x @ w + x).relu(), [_X, (256, 256)]),
    "a residual in place": Awkward(_residual_in_place, [_X, (256, 256)]),
    "a scale and a shift from one tensor": Awkward(lambda x, w, s: x @ w.T * s[0] + s[1], [_X, _W, (2, 128)]),
    "one vector as row and column": Awkward(lambda x, w, s: x @ w.T * s + s[:, None], [_X, _W, (128,)]),
    "an expanded bias": Awkward(lambda x, w, c: torch.addmm(c.expand(128, 128), x, w.T), [_X, _W, (128, 1)]),
    "expanded activations": Awkward(lambda x, w: x.expand(128, 256) @ w.T, [(1, 256), _W], None),
    "an expanded weight": Awkward(lambda x, w: x @ w.expand(256, 128), [_X, (256, 1)], None),
}
FRESH = {
    "a cast weight": Awkward(lambda x, w: x @ w.half().clamp(-1, 1).to(x.dtype).T, [_X, _W]),
    "an updated weight": Awkward(_after_a_step, [_X, _W, _W]),
    "a weight that a GEMM computed": Awkward(lambda x, up, down: x @ (up @ down).T, [_X, (128, 64), (64, 256)], 2),
}


def check_awkward(case, observe, device="cuda"):
    """Every call has new values. `observe(work)` gives the result of `work`, and our launches."""
    compiled = ours_alone(case.function)
    for call in range(3):
        inputs = [torch.randn(size, dtype=torch.bfloat16, device=device) for size in case.sizes]
        expected = case.function(*(x.double() for x in inputs))
        out, ours = observe(lambda: compiled(*inputs)) if call else (compiled(*inputs), None)  # noqa: B023
        assert out.shape == expected.shape
        if expected.any():
            assert_close_in_norm(out, expected)
        else:
            assert not out.any()
        assert ours is None or case.launches in (None, len(ours))
