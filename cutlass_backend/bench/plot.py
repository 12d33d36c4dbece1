"""Draws speed-up against M, with a line for each op."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean

from cutlass_backend.bench.report import library
from cutlass_backend.bench.results import Figure
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.spec.shapes import parse_shape

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Raises UnsupportedError if the plot could not be drawn, so that the user hears before minutes of measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise UnsupportedError(f"the name of a plot must end in {', '.join(_FORMATS)}, and {path.name!r} does not")
    library("matplotlib")


def curves(figures: Sequence[Figure]) -> dict[str, dict[int, float]]:
    """The geometric mean at each M. Models have no M, and are left out."""
    speedups: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for figure in figures:
        with suppress(SpecError):
            m = parse_shape(figure.work).m
            speedups[figure.op][m].append(figure.speedup)

    def label(op: str) -> str:
        return f"{op}, over {' or '.join(sorted({x.baseline for x in figures if x.op == op}))}"

    return {label(op): {m: geometric_mean(own[m]) for m in sorted(own)} for op, own in speedups.items()}


def draw(figures: Sequence[Figure], path: Path) -> None:
    """Raises UnsupportedError."""
    from matplotlib import figure, rc_context

    if not (lines := curves(figures)):
        raise UnsupportedError("there is nothing to plot, since none of these sections times GEMMs by shape")
    page = figure.Figure(figsize=(7, 3.8), layout="constrained")
    axes = page.subplots()
    axes.axhline(1, color="grey", linewidth=1)
    for op, points in lines.items():
        axes.plot(list(points), list(points.values()), marker="o", label=op)
    ticks = sorted({m for points in lines.values() for m in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlabel="Tokens (M)", ylabel="Speed-up", ylim=(0, None))
    axes.set_title(figures[0].environment.get("gpu", ""), fontsize="small")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    with rc_context({"svg.fonttype": "none"}):
        page.savefig(path)
