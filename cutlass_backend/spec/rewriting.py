"""Rewrites an epilogue's tree."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from cutlass_backend.spec.epilogue import ROUNDINGS, Call, Epilogue, Store
from cutlass_backend.spec.gemm import GemmSpec


def substitute(node: Epilogue, change: Callable[[Epilogue], Epilogue]) -> Epilogue:
    """Passes every node through `change`, operands first."""
    if isinstance(node, Call):
        return change(Call(node.function, tuple(substitute(operand, change) for operand in node.operands)))
    return change(replace(node, operand=substitute(node.operand, change)) if isinstance(node, Store) else node)


@lru_cache(maxsize=1024)
def spellings(spec: GemmSpec) -> tuple[GemmSpec, ...]:
    """The spec, then the same without its roundings to bf16 or to fp16, which users may leave out of a name."""

    def without(rounding: str) -> GemmSpec:
        def change(node: Epilogue) -> Epilogue:
            return node.operands[0] if isinstance(node, Call) and node.function == rounding else node

        return replace(spec, epilogue=substitute(spec.epilogue, change))

    return tuple(dict.fromkeys([spec, *map(without, ROUNDINGS.values())]))
