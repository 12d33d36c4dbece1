"""Translates torch's pointwise ops to epilogue expressions, and recognises activations that were decomposed."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product, zip_longest
from math import isclose, pi, sqrt
from operator import mul
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.views import CAST, aten, value
from cutlass_backend.runtime.operands import TORCH_DTYPES, dtype_of
from cutlass_backend.spec import Call, Constant, Epilogue
from cutlass_backend.spec.epilogue import rounded
from cutlass_backend.spec.functions import FUNCTIONS

DTYPES = (*TORCH_DTYPES.values(), torch.bool)
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # the index of the value among the arguments
_ZERO, _ONE = Constant(0.0), Constant(1.0)
_MAX_POWER = 4
Polynomial = list[float]  # coefficients, from the constant up
_GATE_DEPTH = 4  # steps from a gate's argument down to the nearest use of x
_TOLERANCE = 1e-5  # models spell these constants to six digits or more
# For a gate f(p(x)): p, the activation that is x times that gate, and by what factor they differ.
_GATES: dict[str, tuple[Polynomial, str, float]] = {
    "erf": ([0, sqrt(0.5)], "gelu", 2),
    "tanh": ([0, sqrt(2 / pi), 0, 0.044715 * sqrt(2 / pi)], "gelu_tanh", 2),
    "sigmoid": ([0, 1], "silu", 1),
}


def _call(function: str, x: Epilogue, *others: Epilogue) -> Epilogue:
    if function in ("add", "mul") and not isinstance(others[0], Constant) and not x.reads_accumulator:
        x, others = others[0], (x,)  # so that `bias + acc` is the kernel of `acc + bias`
    return x * others[0] if function == "mul" else x.apply(function, *others)


def _sum(function: str, x: Epilogue, y: Epilogue, alpha: Epilogue = _ONE) -> Epilogue:
    return _call(function, x, y * alpha)


def _clamp(x: Epilogue, min: Epilogue | None = None, max: Epilogue | None = None) -> Epilogue:
    x = x if min is None else _call("max", x, min)
    return x if max is None else _call("min", x, max)


def _power(x: Epilogue, exponent: Epilogue) -> Epilogue:
    match exponent:
        case Constant(0.5 | -0.5 as half):
            return _call("sqrt" if half > 0 else "rsqrt", x)
        case Constant(whole) if abs(whole) in range(1, _MAX_POWER + 1):
            power: Epilogue = reduce(mul, [x] * int(abs(whole)))
            return power if whole > 0 else _ONE / power
    raise UnsupportedError(f"the exponent is not a half, or whole and at most {_MAX_POWER}")


def _truth(x: Epilogue) -> Epilogue:
    return _call("ne", x, _ZERO)


def _both(x: Epilogue, y: Epilogue) -> Epilogue:
    return _call("where", x, _truth(y), _ZERO)


def _either(x: Epilogue, y: Epilogue) -> Epilogue:
    return _call("where", x, _ONE, _truth(y))


def _just_one(x: Epilogue, y: Epilogue) -> Epilogue:
    return _call("ne", _truth(x), _truth(y))


def _same_function(name: str, *operands: Epilogue, **options: Epilogue) -> Epilogue:
    if options:
        raise UnsupportedError(f"{name} takes no options in an epilogue")
    return _call(name, *operands)


# Each function of spec/functions.py is the translation of the ATen op that has its name.
_BY_NAME: dict[Any, Callable[..., Epilogue]] = {
    op: partial(_same_function, name) for name, x in FUNCTIONS.items() if (op := getattr(aten, x.torch or name, None))
}
# Keyword arguments have the names that the ops' schemas give them.
_ARITHMETIC: dict[Any, Callable[..., Epilogue]] = {
    **_BY_NAME,
    **{getattr(aten, name): partial(_sum, name) for name in ("add", "sub")},
    aten.clamp_min: partial(_call, "max"),
    aten.clamp_max: partial(_call, "min"),
    aten.clamp: _clamp,
    aten.pow: _power,
    aten.reciprocal: partial(_call, "div", _ONE),
    aten.addcmul: lambda x, y, z, value=_ONE: x + y * z * value,
    aten.addcdiv: lambda x, y, z, value=_ONE: x + y / z * value,
}
_COMPARISONS: dict[Any, Callable[..., Epilogue]] = {
    **{getattr(aten, name): partial(_call, name) for name in ("lt", "le", "eq", "ne")},
    aten.gt: lambda x, y: _call("lt", y, x),
    aten.ge: lambda x, y: _call("le", y, x),
}
# The ops whose result is bool.
_LOGIC: dict[Any, Callable[..., Epilogue]] = {
    aten.where: partial(_call, "where"),
    aten.isnan: lambda x: _call("ne", x, x),
    aten.isinf: lambda x: _call("eq", _call("abs", x), Constant(torch.inf)),
    **dict.fromkeys([aten.logical_not, aten.bitwise_not], partial(_call, "eq", _ZERO)),
    **dict.fromkeys([aten.logical_and, aten.bitwise_and], _both),
    **dict.fromkeys([aten.logical_or, aten.bitwise_or], _either),
    **dict.fromkeys([aten.logical_xor, aten.bitwise_xor], _just_one),
    **_COMPARISONS,
}


def is_free(node: Node) -> bool:
    """Whether a node is a constant, a cast or a broadcast, which Inductor would not write to memory either."""
    return node.target in (*_FILLS, CAST, aten.expand.default)


def is_translatable(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or not torch.is_tensor(node.meta.get("val")):
        return False
    if value(node).dtype not in DTYPES or "rounding_mode" in node.kwargs:
        return False
    return is_free(node) or _function(node) is not None


def translate(node: Any, operand: Callable[[Node], Epilogue], native: torch.dtype) -> Epilogue:
    """Translates a node that `is_translatable`. Drops casts to `native`. Raises UnsupportedError or SpecError."""
    dtype = value(node).dtype
    if node.target in _FILLS:
        return _constant(node.args[_FILLS[node.target]], dtype)
    if is_free(node):
        x, before = operand(node.args[0]), value(node.args[0]).dtype
        if before in (dtype, torch.bool) or dtype in (native, torch.float32):
            return x
        return _truth(x) if dtype == torch.bool else rounded(x, dtype_of(dtype))

    # Eager compares in the tensor's dtype, and computes all else in fp32.
    number_dtype = value(node.args[0]).dtype if node.target.overloadpacket in _COMPARISONS else torch.float32
    if number_dtype not in DTYPES:
        raise UnsupportedError(f"{node} compares integers, which fp32 would round")

    def translated(x: Any) -> Epilogue | None:
        if isinstance(x, Node):
            return operand(x)
        return None if x is None else _constant(x, number_dtype if number_dtype.itemsize == 2 else torch.float64)

    function = _function(node)
    assert function
    return _folded(function(*map(translated, node.args), **{name: translated(x) for name, x in node.kwargs.items()}))


def _function(node: Any) -> Callable[..., Epilogue] | None:
    functions = _LOGIC if value(node).dtype == torch.bool else _ARITHMETIC
    return functions.get(node.target.overloadpacket)


def _constant(number: Any, dtype: torch.dtype) -> Epilogue:
    if not isinstance(number, int | float):
        raise UnsupportedError(f"{number} is not a constant")
    with torch.utils._python_dispatch._disable_current_modes():
        return Constant(float(torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype)))


def _folded(node: Epilogue) -> Epilogue:
    """Replaces the arithmetic of GELU, SiLU or sigmoid with that function, whose device code is far cheaper.

    It goes by the algebra, so it finds hand-written forms too. The node's operands must be folded already.
    """
    match node:
        case Call("div", (x, Call("add", (Call("exp", (Call("neg", (y,)),)), Constant(1.0))))) if x in (y, _ONE):
            return y.apply("silu" if x == y else "sigmoid")
        case Call("mul" | "div"):
            return next(filter(None, (_activation(node, gate) for gate in _factors(node)[1])), node)
    return node


def _activation(whole: Epilogue, gate: Epilogue) -> Epilogue | None:
    match gate:
        case Call("add", (Call("erf" | "tanh" as function, (argument,)), Constant(1.0))) | Call(
            "sigmoid" as function, (argument,)
        ):
            expected, activation, ratio = _GATES[function]
        case _:
            return None
    for x in _terms(argument, _GATE_DEPTH):
        scale, factors = _factors(whole, x)
        if x in factors and gate in factors and _is_close(_polynomial(argument, x), expected):
            rest = Counter(factors) - Counter([x, gate])
            result: Epilogue = reduce(mul, rest.elements(), x.apply(activation)) * (scale * ratio)
            return result
    return None


def _terms(node: Epilogue, depth: int) -> Iterator[Epilogue]:
    """The subexpressions that `node` may be a polynomial in, operands first."""
    if depth and isinstance(node, Call) and node.function in ("add", "mul", "div"):
        for operand in node.operands:
            yield from _terms(operand, depth - 1)
    yield node


def _factors(node: Epilogue, atom: Epilogue | None = None) -> tuple[float, list[Epilogue]]:
    """The product of a node's constant factors, and its other factors. `atom` is not taken apart."""
    match node:
        case Constant(number):
            return number, []
        case Call("mul", (x, y)) if node != atom:
            (left, these), (right, those) = _factors(x, atom), _factors(y, atom)
            return left * right, these + those
        case Call("div", (x, Constant(divisor))) if node != atom and divisor:
            scale, factors = _factors(x, atom)
            return scale / divisor, factors
    return 1, [node]


def _polynomial(node: Epilogue, x: Epilogue) -> Polynomial | None:
    match node:
        case _ if node == x:
            return [0, 1]
        case Constant(number):
            return [number]
        case Call("div", (dividend, Constant(divisor))) if divisor and (p := _polynomial(dividend, x)):
            return [coefficient / divisor for coefficient in p]
        case Call("add" | "mul" as function, (y, z)) if (p := _polynomial(y, x)) and (q := _polynomial(z, x)):
            if function == "add":
                return [sum(pair) for pair in zip_longest(p, q, fillvalue=0.0)]
            result = [0.0] * (len(p) + len(q) - 1)
            for (i, left), (j, right) in product(enumerate(p), enumerate(q)):
                result[i + j] += left * right
            return result
    return None


def _is_close(found: Polynomial | None, expected: Polynomial) -> bool:
    return all(isclose(x, y, rel_tol=_TOLERANCE) for x, y in zip_longest(found or [], expected, fillvalue=0.0))
