"""An epilogue is an expression over the accumulator, evaluated in fp32 and rounded once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass_backend.errors import SpecError
from cutlass_backend.spec.tags import Broadcast, DType

# By arity. templates/pointwise.cuh, runtime/reference.py and standalone/runner/epilogue.h implement each.
FUNCTIONS = {"add": 2, "mul": 2, "relu": 1, "gelu": 1, "gelu_tanh": 1, "silu": 1}
ACTIVATIONS = tuple(name for name, arity in FUNCTIONS.items() if arity == 1)
MAX_INPUTS = 8
_FP32_MAX = 3.4028234e38


class Epilogue:
    """Start from `Epilogue.acc()` and `Epilogue.input(...)`; combine with `+`, `*` and `apply`."""

    @staticmethod
    def acc() -> Epilogue:
        """The product `a @ b`."""
        return Accumulator()

    @staticmethod
    def input(index: int, broadcast: Broadcast | str, dtype: DType | str) -> Epilogue:
        """The tensor passed `index` places after `b`: a "scalar", "row", "column" or "full" matrix."""
        return Input(index, Broadcast(broadcast), DType(dtype))

    def apply(self, activation: str) -> Epilogue:
        check_activation(activation)
        return Call(activation, (self,))

    def __add__(self, other: Epilogue | float) -> Epilogue:
        return Call("add", (self, _as_node(other)))

    def __mul__(self, other: Epilogue | float) -> Epilogue:
        factor = _as_node(other)
        return self if factor == Constant(1) else Call("mul", (self, factor))

    __radd__ = __add__
    __rmul__ = __mul__

    def nodes(self) -> Iterator[Epilogue]:
        """Every node, operands first."""
        if isinstance(self, Call):
            for operand in self.operands:
                yield from operand.nodes()
        yield self

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(sorted({node for node in self.nodes() if isinstance(node, Input)}, key=lambda x: x.index))

    def to_json(self) -> Any:
        match self:
            case Constant(value):
                return value
            case Input(index, broadcast, dtype):
                return ["input", index, broadcast.value, dtype.value]
            case Call(function, operands):
                return [function, *(operand.to_json() for operand in operands)]
        return "acc"

    @staticmethod
    def from_json(data: Any) -> Epilogue:
        match data:
            case "acc":
                return Accumulator()
            case int() | float():
                return Constant(float(data))
            case ["input", index, broadcast, dtype]:
                return Epilogue.input(index, broadcast, dtype)
            case [str(function), *operands]:
                return Call(function, tuple(map(Epilogue.from_json, operands)))
        raise SpecError(f"{data!r} is not an epilogue")


@dataclass(frozen=True)
class Accumulator(Epilogue):
    pass


@dataclass(frozen=True)
class Constant(Epilogue):
    value: float

    def __post_init__(self) -> None:
        if not abs(self.value) <= _FP32_MAX:
            raise SpecError(f"the constant {self.value} is not finite in fp32")


@dataclass(frozen=True)
class Input(Epilogue):
    index: int
    broadcast: Broadcast
    dtype: DType

    def __post_init__(self) -> None:
        if type(self.index) is not int or not 0 <= self.index < MAX_INPUTS:
            raise SpecError(f"an input's index must be from 0 to {MAX_INPUTS - 1}, not {self.index!r}")


@dataclass(frozen=True)
class Call(Epilogue):
    function: str
    operands: tuple[Epilogue, ...]

    def __post_init__(self) -> None:
        if FUNCTIONS.get(self.function) != len(self.operands):
            raise SpecError(f"there is no function {self.function!r} of {len(self.operands)} operands")


def linear_epilogue(bias: DType | None, activation: str | None = None) -> Epilogue:
    """`activation(acc + bias)`, with a bias for each channel."""
    epilogue = Epilogue.acc() + Epilogue.input(0, Broadcast.ROW, bias) if bias else Epilogue.acc()
    return epilogue.apply(activation) if activation else epilogue


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise SpecError(f"unknown activation {activation!r}; expected one of {', '.join(ACTIVATIONS)}")


def _as_node(value: Epilogue | float) -> Epilogue:
    if isinstance(value, Epilogue):
        return value
    if not isinstance(value, int | float):
        raise SpecError(f"an epilogue combines with numbers and epilogues, not {type(value).__name__}")
    return Constant(float(value))
