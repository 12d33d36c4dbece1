"""An epilogue is an expression over the accumulator, evaluated in fp32 and rounded once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isinf
from typing import Any

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.functions import ACTIVATIONS, FUNCTIONS
from cutlass_backend.spec.tags import Broadcast, DType, SpecialType, dtype_or, quoted, word

ROUNDINGS: dict[DType | SpecialType, str] = {DType.BF16: "to_bf16", DType.FP16: "to_fp16"}
MAX_INPUTS = 8
MAX_STORES = 2
MAX_DEPTH = 128
MAX_NODES = 512  # with a value counted once for each use
_FP32_MAX = 3.4028235e38


class Epilogue:
    """Start from `Epilogue.acc()` and `Epilogue.input(...)`; combine with arithmetic and `apply`."""

    _depth = _size = 1
    _reads_accumulator = False

    @staticmethod
    def acc(index: int = 0) -> Epilogue:
        """The product `a @ b`. Using index 1 makes a GEMM gated: that is the product with its second weight."""
        return Accumulator(index)

    @staticmethod
    def input(index: int, broadcast: Broadcast | str, dtype: DType | str) -> Epilogue:
        """The tensor passed `index` places after the weights, with one of the shapes that `Broadcast` names."""
        return Input(index, Broadcast(broadcast), dtype_or(SpecialType.BOOL, dtype))

    def apply(self, activation: str, *others: Epilogue | float) -> Epilogue:
        """One of `FUNCTIONS`, with this as its first operand."""
        return Call(activation_named(activation, FUNCTIONS), (self, *map(_as_node, others)))

    def store(self, index: int, dtype: DType | str) -> Epilogue:
        """The same value, which is also rounded into the matrix passed `index` places after the inputs."""
        return Store(index, DType(dtype), self)

    def __add__(self, other: Epilogue | float) -> Epilogue:
        return self.apply("add", other)

    def __sub__(self, other: Epilogue | float) -> Epilogue:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Epilogue:
        return _as_node(other) - self

    def __mul__(self, other: Epilogue | float) -> Epilogue:
        return self if _as_node(other) == Constant(1) else self.apply("mul", other)

    def __truediv__(self, other: Epilogue | float) -> Epilogue:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Epilogue:
        return _as_node(other) / self

    def __neg__(self) -> Epilogue:
        return self.apply("neg")

    __radd__ = __add__
    __rmul__ = __mul__

    def nodes(self) -> Iterator[Epilogue]:
        """Every node, operands first."""
        pending, backwards = [self], []
        while pending:
            backwards.append(node := pending.pop())
            if isinstance(node, Call | Store):
                pending += node.operands
        return reversed(backwards)

    @property
    def size(self) -> int:
        """The number of nodes, with a value counted once for each use."""
        return self._size

    @property
    def reads_accumulator(self) -> bool:
        return self._reads_accumulator

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(sorted({node for node in self.nodes() if isinstance(node, Input)}, key=lambda x: x.index))

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(sorted({node for node in self.nodes() if isinstance(node, Store)}, key=lambda x: x.index))

    def to_json(self) -> Any:
        match self:
            case Accumulator(1):
                return "acc1"
            case Constant(value):
                return str(value) if isinf(value) else value
            case Store(index, dtype, operand):
                return ["store", index, dtype.value, operand.to_json()]
            case Input(index, broadcast, dtype):
                return ["input", index, broadcast.value, dtype.value]
            case Call(function, operands):
                return [function, *(operand.to_json() for operand in operands)]
        return "acc"

    @staticmethod
    def from_json(data: Any, depth: int = 1) -> Epilogue:
        _check_depth(depth)
        match data:
            case "acc" | "acc1":
                return Accumulator(int(data == "acc1"))
            case ["store", index, dtype, operand]:
                return Epilogue.from_json(operand, depth + 1).store(index, dtype)
            case "inf" | "-inf":
                return Constant(float(data))
            case int() | float():
                return Constant(data)
            case ["input", index, broadcast, dtype]:
                return Epilogue.input(index, broadcast, dtype)
            case [str(function), *operands]:
                return Call(function, tuple(Epilogue.from_json(operand, depth + 1) for operand in operands))
        raise SpecError(f"{quoted(data)} is not an epilogue")


@dataclass(frozen=True)
class Accumulator(Epilogue):
    index: int = 0
    _reads_accumulator = True

    def __post_init__(self) -> None:
        _check_index("an accumulator", self.index, 2)


@dataclass(frozen=True)
class Constant(Epilogue):
    value: float

    def __post_init__(self) -> None:
        if not isinstance(self.value, int | float):
            raise SpecError(f"an epilogue combines with numbers and epilogues, not {type(self.value).__name__}")
        if not (abs(self.value) <= _FP32_MAX or abs(self.value) == inf):
            raise SpecError(f"the constant {quoted(self.value)} is not finite in fp32")
        vars(self).update(value=float(self.value))


@dataclass(frozen=True)
class Input(Epilogue):
    index: int
    broadcast: Broadcast
    dtype: DType | SpecialType

    def __post_init__(self) -> None:
        _check_index("an input", self.index, MAX_INPUTS)
        vars(self).update(broadcast=Broadcast(self.broadcast), dtype=dtype_or(SpecialType.BOOL, self.dtype))


@dataclass(frozen=True)
class Store(Epilogue):
    index: int
    dtype: DType
    operand: Epilogue

    def __post_init__(self) -> None:
        _check_index("a store", self.index, MAX_STORES)
        vars(self).update(dtype=DType(self.dtype), **_extents_above(self.operands))

    @property
    def operands(self) -> tuple[Epilogue]:
        return (self.operand,)


@dataclass(frozen=True)
class Call(Epilogue):
    function: str
    operands: tuple[Epilogue, ...]

    def __post_init__(self) -> None:
        require_type("operands", self.operands, tuple)
        function = _listed(self.function, FUNCTIONS)
        if function is None or FUNCTIONS[function].arity != len(self.operands):
            raise SpecError(f"there is no function {quoted(self.function)} of {len(self.operands)} operands")
        vars(self).update(function=function, **_extents_above(self.operands))


def substitute(node: Epilogue, change: Callable[[Epilogue], Epilogue]) -> Epilogue:
    """Passes every node through `change`, operands first."""
    if isinstance(node, Call):
        return change(Call(node.function, tuple(substitute(operand, change) for operand in node.operands)))
    return change(replace(node, operand=substitute(node.operand, change)) if isinstance(node, Store) else node)


def rounded(node: Epilogue, dtype: DType | SpecialType) -> Epilogue:
    """The value that a tensor of this dtype would hold."""
    return node.apply(ROUNDINGS[dtype]) if dtype in ROUNDINGS else node


def linear_epilogue(dtype: DType, bias: DType | None, activation: str | None = None) -> Epilogue:
    """`activation(acc + bias)`, with a bias for each channel. As in eager, the activation sees a value in `dtype`."""
    epilogue = Epilogue.acc() + Epilogue.input(0, Broadcast.ROW, bias) if bias else Epilogue.acc()
    return rounded(epilogue, dtype).apply(activation) if activation else epilogue


def scaled_linear_epilogue(dtype: DType, scales: DType, bias: DType | None, activation: str | None = None) -> Epilogue:
    """The same for W8A8: the accumulator first takes a scale for each token, in fp32, and one for each channel."""
    epilogue = (
        Epilogue.acc() * Epilogue.input(0, Broadcast.COLUMN, DType.FP32) * Epilogue.input(1, Broadcast.ROW, scales)
    )
    if bias:
        epilogue += Epilogue.input(2, Broadcast.ROW, bias)
    return rounded(epilogue, dtype).apply(activation) if activation else epilogue


def gate(x: Epilogue, up: Epilogue, activation: str, limit: float | None, alpha: float | None) -> Epilogue:
    """`activation(x) * up`, with `x` at most `limit` and `up` within it.

    With `alpha` it is gpt-oss's form of SwiGLU, `x * sigmoid(alpha * x) * (up + 1)`.
    """
    if limit is not None:
        x, up = x.apply("min", limit), up.apply("min", limit).apply("max", -limit)
    if alpha is None:
        return x.apply(activation_named(activation)) * up
    if activation != "silu":
        raise SpecError(f'alpha is for the activation "silu", not {quoted(activation)}')
    return x * (x * alpha).apply("sigmoid") * (up + 1)


def activation_named(name: object, known: Collection[str] = ACTIVATIONS) -> str:
    if found := _listed(name, known):
        return found
    raise SpecError(f"unknown activation {quoted(name)}; expected one of {', '.join(known)}")


def check_node(name: str, node: object) -> None:
    """Refuses an object that is not one of our nodes. Templates print a node's fields, so they must be checked."""
    if type(node) not in (Accumulator, Constant, Input, Store, Call):
        require_type(name, node, Epilogue)
        raise SpecError(f"{name} must start from Epilogue.acc() or Epilogue.input(...)")


def _listed(name: object, known: Collection[str]) -> str | None:
    text = word(name)
    return next((each for each in known if each == text), None)


def _extents_above(operands: tuple[Epilogue, ...]) -> dict[str, int]:
    """A new node's depth and size. They are stored, since walking shared subexpressions takes exponential time."""
    for operand in operands:
        check_node("an operand", operand)
    depth, size = 1 + max(x._depth for x in operands), 1 + sum(x._size for x in operands)
    _check_depth(depth)
    if size > MAX_NODES:
        raise SpecError(f"an epilogue has at most {MAX_NODES} nodes, with a value counted once for each use")
    return {"_depth": depth, "_size": size, "_reads_accumulator": any(x._reads_accumulator for x in operands)}


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SpecError(f"an epilogue is at most {MAX_DEPTH} steps deep")


def _check_index(owner: str, index: object, count: int) -> None:
    if type(index) is not int or not 0 <= index < count:
        raise SpecError(f"{owner}'s index must be from 0 to {count - 1}, not {quoted(index)}")


def _as_node(value: Epilogue | float) -> Epilogue:
    return value if isinstance(value, Epilogue) else Constant(value)
