"""Rewrites an epilogue's tree."""

from collections.abc import Callable
from dataclasses import replace

from cutlass_backend.spec.epilogue import Call, Epilogue, Store


def substitute(node: Epilogue, change: Callable[[Epilogue], Epilogue]) -> Epilogue:
    """Passes every node through `change`, operands first."""
    if isinstance(node, Call):
        return change(Call(node.function, tuple(substitute(operand, change) for operand in node.operands)))
    return change(replace(node, operand=substitute(node.operand, change)) if isinstance(node, Store) else node)
