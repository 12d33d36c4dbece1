"""Finds GELU, SiLU and sigmoid in the arithmetic that they were decomposed to. Their own device code is far cheaper.

It goes by the algebra, so it finds the forms that models write by hand too.
"""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import product, zip_longest
from math import isclose, pi, sqrt
from operator import mul

from cutlass_backend.spec import Call, Constant, Epilogue

Polynomial = list[float]  # coefficients, from the constant up
_ONE = Constant(1.0)
_GATE_DEPTH = 4  # steps from a gate's argument down to the nearest use of x
_TOLERANCE = 1e-5  # models spell these constants to six digits or more
# For a gate f(p(x)): p, the activation that is x times that gate, and by what factor they differ.
_GATES: dict[str, tuple[Polynomial, str, float]] = {
    "erf": ([0, sqrt(0.5)], "gelu", 2),
    "tanh": ([0, sqrt(2 / pi), 0, 0.044715 * sqrt(2 / pi)], "gelu_tanh", 2),
    "sigmoid": ([0, 1], "silu", 1),
}


def call(function: str, x: Epilogue, *others: Epilogue) -> Epilogue:
    if function in ("add", "mul") and not isinstance(others[0], Constant) and not x.reads_accumulator:
        x, others = others[0], (x,)  # so that `bias + acc` is the kernel of `acc + bias`
    return x * others[0] if function == "mul" else x.apply(function, *others)


def folded(node: Epilogue) -> Epilogue:
    """Of a node whose operands are folded already."""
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
    """What it may be a polynomial in, operands first."""
    if depth and isinstance(node, Call) and node.function in ("add", "mul", "div"):
        for operand in node.operands:
            yield from _terms(operand, depth - 1)
    yield node


def _factors(node: Epilogue, atom: Epilogue | None = None) -> tuple[float, list[Epilogue]]:
    """The product of its constant factors, and the others. `atom` is not taken apart."""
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
