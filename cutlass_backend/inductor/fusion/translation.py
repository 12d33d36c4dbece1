"""Turns a set of nodes that follow a GEMM into an epilogue, and the tensors that it reads."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor.fusion import pointwise, traffic
from cutlass_backend.inductor.fusion.frame import REARRANGEMENTS, Frame
from cutlass_backend.inductor.fusion.matmul import Matmul
from cutlass_backend.inductor.traced import value
from cutlass_backend.inductor.views import View
from cutlass_backend.runtime.operands import dtype_of, torch_dtype
from cutlass_backend.spec import Accumulator, Broadcast, Call, DType, Epilogue, Input, SpecialType
from cutlass_backend.spec.epilogue import MAX_INPUTS, rounded, substitute

_MAX_NODES = 256  # with a value counted once for each use
_MAX_DEPTH = 32  # of the steps that lead to an operand, and are computed here


class TooLargeError(UnsupportedError):
    """No epilogue can hold all of `nodes`."""

    def __init__(self, reason: str, nodes: set[Node]) -> None:
        super().__init__(reason)
        self.nodes = nodes


class Translation:
    """`region` has the results of the `matmuls`, and the nodes that come of them. Raises UnsupportedError."""

    def __init__(self, matmuls: Sequence[Matmul], region: Mapping[Node, Frame], result: Node, stored: Sequence[Node]):
        self.visited: set[Node] = set(region)
        self._matmuls, self._region, self._stored = matmuls, region, stored
        self._extents, self._device = matmuls[0].extents, value(result).device
        self._native = torch_dtype(matmuls[0].recipe.head.out_dtype)
        self._done: dict[tuple[Node, Node], Epilogue] = {}
        self._leaves: list[tuple[View, Broadcast]] = []
        try:
            self.tail = _without_rounding(self._value(result), result)
        except SpecError as error:
            raise UnsupportedError(str(error)) from None

    @property
    def inputs(self) -> list[View]:
        return [view for view, _ in self._leaves]

    def _value(self, node: Node, user: Node | None = None, depth: int = 0) -> Epilogue:
        """`user` is the node of the region that it is broadcast to."""
        user, depth = (node, 0) if user is None or node in self._region else (user, depth + 1)
        if (node, user) not in self._done:
            expression = self._translate(node, user, depth)
            if expression.size > _MAX_NODES:
                raise self._too_large(f"{_MAX_NODES} nodes", user)
            if node in self._stored:
                expression = expression.store(self._stored.index(node), dtype_of(value(node).dtype))
            self._done[node, user] = expression
        return self._done[node, user]

    def _too_large(self, limit: str, last: Node) -> TooLargeError:
        return TooLargeError(f"the epilogue would have more than {limit}", {last, *(user for _, user in self._done)})

    def _translate(self, node: Any, user: Node, depth: int) -> Epilogue:
        for index, matmul in enumerate(self._matmuls):
            if node is matmul.result:
                tail, dtype = substitute(matmul.recipe.tail, partial(self._adopted, index)), matmul.recipe.tail_dtype
                return rounded(tail, dtype) if dtype else tail
        if node in self._region and node.target in REARRANGEMENTS:
            return self._value(node.args[0])
        if node in self._region or (depth < _MAX_DEPTH and self._is_inlined(node)):
            self.visited.add(node)
            return pointwise.translate(node, partial(self._value, user=user, depth=depth), self._native)
        return self._leaf(node, user)

    def _adopted(self, index: int, node: Epilogue) -> Epilogue:
        """A node of the tail that a matmul has already."""
        if isinstance(node, Input):
            matmul = self._matmuls[index]
            return self._input(matmul.operands[node.index - len(matmul.recipe.tail.inputs)], node.broadcast)
        return Accumulator(index) if isinstance(node, Accumulator) else node

    def _is_inlined(self, node: Node) -> bool:
        """An operand that would not be in memory is computed in the epilogue, as Inductor would do."""
        tensors = [x.meta.get("val") for x in node.all_input_nodes]
        if not pointwise.is_known(node) or any(x.dtype not in pointwise.DTYPES for x in tensors if torch.is_tensor(x)):
            return False
        return pointwise.is_free(node) or not traffic.is_written(node, self._region)

    def _leaf(self, node: Node, user: Node) -> Epilogue:
        x = node.meta.get("val")
        if not isinstance(x, torch.Tensor) or x.dtype not in pointwise.DTYPES or x.device != self._device:
            raise UnsupportedError(f"{node} is not a tensor of floats or bools on the same device")
        view, broadcast = self._region[user].as_input(node, user, self._extents)
        if broadcast is Broadcast.FULL and not traffic.is_written(node, self._region):
            raise UnsupportedError(f"{node} would be written to memory just to be read here")
        if len(self._leaves) == MAX_INPUTS and (view, broadcast) not in self._leaves:
            raise self._too_large(f"{MAX_INPUTS} inputs", user)
        return self._input(view, broadcast)

    def _input(self, view: View, broadcast: Broadcast) -> Epilogue:
        if (view, broadcast) not in self._leaves:
            self._leaves.append((view, broadcast))
        dtype: DType | SpecialType = SpecialType.BOOL if view.value.dtype == torch.bool else dtype_of(view.value.dtype)
        return Input(self._leaves.index((view, broadcast)), broadcast, dtype)


def _without_rounding(expression: Epilogue, node: Node) -> Epilogue:
    """Writing the result does that."""
    if isinstance(expression, Call) and expression.function == pointwise.ROUNDINGS.get(value(node).dtype):
        return expression.operands[0]
    return expression
