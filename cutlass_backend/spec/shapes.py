"""Reads the sizes that users give, and states their limits."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cutlass_backend.errors import SpecError
from cutlass_backend.spec.gemm import MAX_EXTENT, Problem
from cutlass_backend.spec.tags import quoted

MAX_ELEMENTS = 2**38  # of one operand, which is 128 GiB even in int4

_SEPARATOR = re.compile("([xX,\N{MULTIPLICATION SIGN}])")
_THOUSANDS = re.compile(r"(?<![0-9])[0-9]{1,3},[0-9]{3}(?![0-9])")


def parse_shape(text: str) -> Problem:
    """Reads `MxNxK` or `M,N,K`, and then any batch size. Raises SpecError."""
    sizes = [size.strip() for size in _SEPARATOR.split(text)[::2]]
    if _may_have_thousands(text):
        raise SpecError(f"{quoted(text)} is ambiguous; write sizes without thousands separators, as in 16x4096x4096")
    if len(sizes) not in (3, 4) or not all(re.fullmatch("[1-9][0-9]*", size) for size in sizes):
        raise SpecError(f"{quoted(text)} is not three positive sizes, as in 16x4096x4096")
    if max(map(len, sizes)) > len(str(MAX_EXTENT)):
        raise SpecError(f"{quoted(text)} has an extent above {MAX_EXTENT}")
    problem = Problem(*map(int, sizes))
    if flaw := flaw_in_size(problem):
        raise SpecError(flaw)
    return problem


def as_problem(shape: str | Sequence[int]) -> Problem:
    """Reads text, or whole numbers of any type, whose limits `flaw_in_size` checks. Raises SpecError."""
    if isinstance(shape, str):
        return parse_shape(shape)
    with suppress(TypeError):
        extents: list[Any] = list(shape[:5]) if isinstance(shape, Sequence) else []
        if len(extents) in (3, 4) and bool not in map(type, extents):
            return Problem(*map(operator.index, extents))
    raise SpecError(f"the shape must be three whole numbers, (M, N, K), and then any batch size; not {quoted(shape)}")


def flaw_in_size(problem: Problem) -> str | None:
    """Why no kernel takes a problem of this size, if that is so. Its batches may be groups, which divide M or K."""
    m, n, k, batches = problem
    if max(problem) > MAX_EXTENT:
        return f"{problem} has an extent above {MAX_EXTENT}"
    if min(problem) < 1:
        return f"{problem} is empty"
    if max(m * n, m * k, n * k, batches * n * min(m, k)) > MAX_ELEMENTS:
        return f"{problem} has an operand of more than {MAX_ELEMENTS} elements"
    return None


def _may_have_thousands(text: str) -> bool:
    """`16,384,512` can only be three sizes. `16,384x512` and `16,384, 512` may be two."""
    has_other_separators = re.search(r"[^0-9,]|,0", text.strip())
    return bool(has_other_separators and _THOUSANDS.search(text))
