"""What differs between two sets of results.

Speed-ups are compared, and not times: a card's pace varies between runs by far more than that of two kernels in one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import hypot
from typing import NamedTuple

from cutlass_backend.bench.results import Figure

_STANDARD_ERRORS = 3


class Change(NamedTuple):
    old: Figure | None
    new: Figure | None
    findings: Sequence[str]  # none if nothing changed
    is_regression: bool = False


def between(old: Sequence[Figure], new: Sequence[Figure], tolerance: float) -> Iterator[Change]:
    """One for each piece of work. Where a file has it twice in the same dtype, the later line counts."""
    olds, news = _by_work(old), _by_work(new)
    for work in olds | news:
        before, after = olds[work], news[work]
        pairs = [(before.pop(dtype), after.pop(dtype)) for dtype in list(before) if dtype in after]
        while before and after:
            pairs.append((before.popitem()[1], after.popitem()[1]))
        yield from (_judge(*pair, tolerance) for pair in pairs)
        yield from (Change(figure, None, ["only in OLD"]) for figure in before.values())
        yield from (Change(None, figure, ["only in NEW"]) for figure in after.values())


def in_environment(old: Sequence[Figure], new: Sequence[Figure]) -> Iterator[str]:
    def values(figures: Sequence[Figure], key: str) -> str:
        return " and ".join(sorted({str(figure.environment.get(key)) for figure in figures}))

    for key in dict.fromkeys(key for figure in [*old, *new] for key in figure.environment if key != "date"):
        if values(old, key) != values(new, key):
            yield f"{key}: {values(old, key)} -> {values(new, key)}"


def _by_work(figures: Sequence[Figure]) -> dict[tuple[str, str, str], dict[str, Figure]]:
    found: dict[tuple[str, str, str], dict[str, Figure]] = defaultdict(dict)
    for figure in figures:
        found[figure.section, figure.op, figure.work][figure.dtype] = figure
    return found


def _judge(old: Figure, new: Figure, tolerance: float) -> Change:
    slowdown, margin = old.speedup / new.speedup, 1 + max(tolerance, _STANDARD_ERRORS * hypot(old.noise, new.noise))
    findings = {
        f"SLOWER by {slowdown - 1:.1%}": slowdown > margin,
        f"faster by {1 / slowdown - 1:.1%}": 1 / slowdown > margin,
        f"DTYPE {old.dtype} -> {new.dtype}": old.dtype != new.dtype,
        f"baseline {old.baseline} -> {new.baseline}": old.baseline != new.baseline,
        f"kernel {_apart(old.kernel, new.kernel)} -> {_apart(new.kernel, old.kernel)}": old.kernel != new.kernel,
    }
    is_regression = slowdown > margin or old.dtype != new.dtype
    return Change(old, new, [text for text, holds in findings.items() if holds], is_regression)


def _apart(kernels: str, others: str) -> str:
    """A model has many, most of which stay."""
    shared = set(others.split(", "))
    return ", ".join(name for name in kernels.split(", ") if name not in shared) or "none"
