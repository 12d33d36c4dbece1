"""Torch's pointwise ops, each as a function of epilogues."""

from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.fusion.folding import call, folded
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import CAST, aten
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Constant, Epilogue

DTYPES = (*TORCH_DTYPES.values(), torch.bool)
ROUNDINGS = {torch.bfloat16: "to_bf16", torch.float16: "to_fp16"}
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # where each has its number
_ZERO, _ONE = Constant(0.0), Constant(1.0)
_MAX_POWER = 4


def _sum(function: str, x: Epilogue, y: Epilogue, alpha: Epilogue = _ONE) -> Epilogue:
    return call(function, x, y * alpha)


def _clamp(x: Epilogue, min: Epilogue | None = None, max: Epilogue | None = None) -> Epilogue:
    x = x if min is None else call("max", x, min)
    return x if max is None else call("min", x, max)


def _power(x: Epilogue, exponent: Epilogue) -> Epilogue:
    match exponent:
        case Constant(0.5 | -0.5 as half):
            return call("sqrt" if half > 0 else "rsqrt", x)
        case Constant(whole) if abs(whole) in range(1, _MAX_POWER + 1):
            power: Epilogue = reduce(mul, [x] * int(abs(whole)))
            return power if whole > 0 else _ONE / power
    raise UnsupportedError(f"the exponent is not a half, or whole and at most {_MAX_POWER}")


def _truth(x: Epilogue) -> Epilogue:
    return call("ne", x, _ZERO)


def _both(x: Epilogue, y: Epilogue) -> Epilogue:
    return call("where", x, _truth(y), _ZERO)


def _either(x: Epilogue, y: Epilogue) -> Epilogue:
    return call("where", x, _ONE, _truth(y))


def _just_one(x: Epilogue, y: Epilogue) -> Epilogue:
    return call("ne", _truth(x), _truth(y))


_UNARY = ("relu", "sigmoid", "tanh", "erf", "exp", "log", "sqrt", "rsqrt", "neg", "abs")
# Keyword arguments have the names that the ops' schemas give them.
_ARITHMETIC: dict[Any, Callable[..., Epilogue]] = {
    **{getattr(aten, name): partial(call, name) for name in (*_UNARY, "mul", "div")},
    **{getattr(aten, name): partial(_sum, name) for name in ("add", "sub")},
    **dict.fromkeys([aten.maximum, aten.clamp_min], partial(call, "max")),
    **dict.fromkeys([aten.minimum, aten.clamp_max], partial(call, "min")),
    aten.clamp: _clamp,
    aten.pow: _power,
    aten.reciprocal: partial(call, "div", _ONE),
    aten.addcmul: lambda x, y, z, value=_ONE: x + y * z * value,
    aten.addcdiv: lambda x, y, z, value=_ONE: x + y / z * value,
}
_COMPARISONS: dict[Any, Callable[..., Epilogue]] = {
    **{getattr(aten, name): partial(call, name) for name in ("lt", "le", "eq", "ne")},
    aten.gt: lambda x, y: call("lt", y, x),
    aten.ge: lambda x, y: call("le", y, x),
}
_TESTS: dict[Any, Callable[..., Epilogue]] = {
    aten.isnan: lambda x: call("ne", x, x),
    aten.isinf: lambda x: call("eq", call("abs", x), Constant(torch.inf)),
}
_LOGIC: dict[Any, Callable[..., Epilogue]] = {
    **dict.fromkeys([aten.logical_not, aten.bitwise_not], partial(call, "eq", _ZERO)),
    **dict.fromkeys([aten.logical_and, aten.bitwise_and], _both),
    **dict.fromkeys([aten.logical_or, aten.bitwise_or], _either),
    **dict.fromkeys([aten.logical_xor, aten.bitwise_xor], _just_one),
    **_COMPARISONS,
    **_TESTS,
}
_SELECTIONS: dict[Any, Callable[..., Epilogue]] = {aten.where: partial(call, "where")}


def is_free(node: Node) -> bool:
    """Whether it is a constant, a cast or a broadcast, which Inductor would not write to memory either."""
    return node.target in (*_FILLS, CAST, aten.expand.default)


def is_known(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or not torch.is_tensor(node.meta.get("val")):
        return False
    if value(node).dtype not in DTYPES or "rounding_mode" in node.kwargs:
        return False
    return is_free(node) or _function(node) is not None


def translate(node: Any, operand: Callable[[Node], Epilogue], native: torch.dtype) -> Epilogue:
    """Of a node that `is_known`. Casts to `native` are dropped. Raises UnsupportedError or SpecError."""
    dtype = value(node).dtype
    if node.target in _FILLS:
        return _constant(node.args[_FILLS[node.target]], dtype)
    if is_free(node):
        x, before = operand(node.args[0]), value(node.args[0]).dtype
        if before in (dtype, torch.bool) or dtype in (native, torch.float32):
            return x
        return _truth(x) if dtype == torch.bool else call(ROUNDINGS[dtype], x)

    # Eager compares in the tensor's dtype, and computes all else in fp32.
    number_dtype = value(node.args[0]).dtype if node.target.overloadpacket in _COMPARISONS else torch.float32
    if number_dtype not in DTYPES:
        raise UnsupportedError(f"{node} compares integers, which fp32 would round")

    def translated(x: Any) -> Epilogue | None:
        if isinstance(x, Node):
            return operand(x)
        return None if x is None else _constant(x, number_dtype if number_dtype in ROUNDINGS else torch.float64)

    function = _function(node)
    assert function
    return folded(function(*map(translated, node.args), **{name: translated(x) for name, x in node.kwargs.items()}))


def _function(node: Any) -> Callable[..., Epilogue] | None:
    functions = _LOGIC if value(node).dtype == torch.bool else _ARITHMETIC
    return functions.get(node.target.overloadpacket) or _SELECTIONS.get(node.target.overloadpacket)


def _constant(number: Any, dtype: torch.dtype) -> Epilogue:
    if not isinstance(number, int | float):
        raise UnsupportedError(f"{number} is not a constant")
    with torch.utils._python_dispatch._disable_current_modes():
        return Constant(float(torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype)))
