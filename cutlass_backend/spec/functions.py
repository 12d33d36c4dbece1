"""The functions that an epilogue may call.

A row here is all that rendering, the cost models, the torch fallback and the float64 reference need. The standalone
programs have their own reference, in standalone/runner/bounds.h, and a test holds the two to the same list.
"""

from typing import NamedTuple

FP32_MAX = 3.4028234663852886e38


class Tolerance(NamedTuple):
    """How far an approximation may be from the exact value."""

    of_result: float = 0
    constant: float = 0
    of_operand: float = 0


class Function(NamedTuple):
    arity: int
    cuda: str  # an fp32 expression in x, y and z, which may call the helpers in templates/pointwise.cuh
    torch: str | None = None  # its name in torch or torch.nn.functional, if torch has it under another
    cycles: int = 1  # that a warp takes for one value in each lane; the special function unit takes 8 per instruction
    tolerance: Tolerance = Tolerance()
    turning_points: tuple[float, ...] = ()  # it is monotonic in each operand between these


_CLOSE = Tolerance(2**-15)
_CLOSE_NEAR_ZERO = Tolerance(2**-15, constant=2**-21)
_CLOSE_IN_ITS_TAIL = Tolerance(2**-15, of_operand=2**-18)

# Comparisons give 0 or 1, `where` tests for zero, and `min` and `max` propagate NaN.
FUNCTIONS = {
    "relu": Function(1, "x < 0.f ? 0.f : x"),
    "gelu": Function(1, "fast_gelu(x)", None, 13, _CLOSE_IN_ITS_TAIL, (-FP32_MAX, -0.7517915)),
    "gelu_tanh": Function(1, "fast_gelu_tanh(x)", None, 16, _CLOSE_IN_ITS_TAIL, (-FP32_MAX, -0.7524614)),
    "silu": Function(1, "x * fast_sigmoid(x)", None, 16, _CLOSE, (-FP32_MAX, -1.2784645)),
    "sigmoid": Function(1, "fast_sigmoid(x)", None, 16, _CLOSE),
    "tanh": Function(1, "tanhf(x)", None, 20, _CLOSE_NEAR_ZERO),
    "erf": Function(1, "erff(x)", None, 26, _CLOSE_NEAR_ZERO),
    "exp": Function(1, "expf(x)", None, 10, _CLOSE),
    "log": Function(1, "logf(x)", None, 22, _CLOSE_NEAR_ZERO, (0.0,)),
    "sqrt": Function(1, "sqrt_approx(x)", None, 8, _CLOSE, (0.0,)),
    "rsqrt": Function(1, "rsqrt_approx(x)", None, 8, _CLOSE, (0.0, -0.0)),
    "neg": Function(1, "-x"),
    "abs": Function(1, "fabsf(x)", turning_points=(0.0,)),
    "to_bf16": Function(1, "round_to_bf16(x)"),
    "to_fp16": Function(1, "round_to_fp16(x)"),
    "add": Function(2, "x + y"),
    "sub": Function(2, "x - y"),
    "mul": Function(2, "x * y", turning_points=(0.0,)),
    "div": Function(2, "div_full(x, y)", None, 10, _CLOSE, (0.0, -0.0)),
    "min": Function(2, "min_nan(x, y)", "minimum"),
    "max": Function(2, "max_nan(x, y)", "maximum"),
    "lt": Function(2, "x < y"),
    "le": Function(2, "x <= y"),
    "eq": Function(2, "x == y"),
    "ne": Function(2, "x != y"),
    "where": Function(3, "x != 0.f ? y : z"),
}
UNARY = tuple(name for name, function in FUNCTIONS.items() if function.arity == 1)
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")  # those that `cutlass_backend.linear` takes
