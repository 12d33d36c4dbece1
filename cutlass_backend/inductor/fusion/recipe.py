"""What a fused GEMM computes, kept in the steps in which it was written, so that its rivals can take the same ones."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor.compressed.product import Origin
from cutlass_backend.spec import Accumulator, Broadcast, Call, DType, Epilogue, GemmSpec, Input, SpecialType
from cutlass_backend.spec.epilogue import rounded, substitute


@dataclass(frozen=True)
class Recipe:
    """The inputs of its spec are those of each head, then those of the tail."""

    origin: Origin
    head: GemmSpec  # one GEMM op, with its own scales and bias
    tail: Epilogue = field(default_factory=Accumulator)  # in which an accumulator stands for a head's result
    tail_dtype: DType | None = None  # None if there is no tail
    parts: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType | SpecialType:
        return self.tail_dtype or self.head.out_dtype

    @cached_property
    def head_inputs(self) -> int:
        """Of all heads of one part."""
        return len(self.head.epilogue.inputs) * (1 + (Accumulator(1) in self.tail.nodes()))

    @property
    def is_bias(self) -> bool:
        """Whether its tail only adds a row to a GEMM that has no bias, and so counts as part of that GEMM."""
        match self.tail, self.head.epilogue:
            case _, Call("add", _):
                return False
            case Call("add", (Accumulator(), Input(_, Broadcast.ROW))), _:
                return self.dtype is self.head.out_dtype
        return False

    @cached_property
    def rounded_tail(self) -> Epilogue:
        """The tail, which sees each GEMM's result as eager would store it: with its overflows and its ties."""
        dtype = self.head.out_dtype
        if self.is_bias or (self.tail == Accumulator() and self.dtype is dtype):
            return self.tail
        return substitute(self.tail, lambda node: rounded(node, dtype) if isinstance(node, Accumulator) else node)

    @cached_property
    def spec(self) -> GemmSpec:
        """Raises UnsupportedError if it is beyond a spec's limits."""
        dtype = self.tail_dtype if self.head.operands and self.tail_dtype else self.head.dtype
        try:
            epilogue = substitute(self.rounded_tail, self._in_spec)
            return self.head.replace(dtype=dtype, out_dtype=self.dtype, epilogue=epilogue, parts=self.parts)
        except SpecError as error:
            raise UnsupportedError(str(error)) from None

    def _in_spec(self, node: Epilogue) -> Epilogue:
        if isinstance(node, Accumulator):
            first_input = node.index * len(self.head.epilogue.inputs)
            return substitute(self.head.epilogue, partial(_renumbered, first_input, node))
        return _renumbered(self.head_inputs, node, node)

    def dumps(self) -> str:
        return json.dumps([self.origin.value, self.head.to_json(), self.tail.to_json(), self.tail_dtype, self.parts])

    @staticmethod
    def loads(text: str) -> Recipe:
        origin, head, tail, dtype, parts = json.loads(text)
        head, tail = GemmSpec.from_json(head), Epilogue.from_json(tail)
        return Recipe(Origin(origin), head, tail, dtype and DType(dtype), tuple(parts))


def _renumbered(first_input: int, acc: Epilogue, node: Epilogue) -> Epilogue:
    if isinstance(node, Input):
        return replace(node, index=first_input + node.index)
    return acc if isinstance(node, Accumulator) else node
