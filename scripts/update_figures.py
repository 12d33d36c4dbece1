"""Rewrites the marked tables of docs/benchmarks.md, and its plot, from the JSON lines of `bench`."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

import click

from cutlass_backend.bench import plot, results
from cutlass_backend.bench.report import Means, linear_means
from cutlass_backend.bench.results import Figure
from cutlass_backend.errors import CutlassBackendError, FormatError
from cutlass_backend.spec.shapes import parse_shape
from scripts.measure import DIRTY, RESULTS, ROOT

Table = list[list[str]]  # the heading, then the rows
_START, _END = "<!-- figures:", "<!-- end of figures -->"
_BLOCK = re.compile(rf"^({_START} (\S+) (\S+) ?([^\n]*?) -->)\n(?:(?!{_START}).)*?^{_END}$", re.MULTILINE | re.DOTALL)
_PLOTTED = "linears"
_TOKEN_PARTS = {  # each column's op
    "GPU": "GPU time",
    "Host": "host time",
    "First token": "first token",
    "With no compile": "token with no compile",
}


def _time(us: float) -> str:
    return f"{us / 1e6:.1f} s" if us >= 1e6 else f"{us / 1e3:.1f} ms" if us >= 1e4 else f"{us:.1f} us"


def _cell(figure: Figure) -> str:
    return f"{figure.speedup:.2f} ({_time(figure.us)})"


def _pivot(corner: str, cells: Iterable[tuple[str, str, str]]) -> Table:
    """From each cell's row, column and text."""
    texts = {(row, column): text for row, column, text in cells}
    rows, columns = map(dict.fromkeys, zip(*texts, strict=True))
    return [[corner, *columns], *([row, *(texts.get((row, column), "") for column in columns)] for row in rows)]


def _rows(figures: Sequence[Figure]) -> Table:
    rows = ([x.op, x.work, x.baseline, _time(x.baseline_us), _time(x.us), f"{x.speedup:.2f}"] for x in figures)
    return [["What", "Size", "Baseline", "Its time", "Ours", "Speed-up"], *rows]


def _layers(figures: Sequence[Figure]) -> Table:
    """For `moe`, whose work is like "Mixtral-8x7B, 16 tokens"."""
    cells = []
    for x in figures:
        layer, _, tokens = x.work.partition(", ")
        column = f"M = {tokens.replace(' tokens', '')}"
        cells += [(f"{layer}, baseline", column, f"({_time(x.baseline_us)})"), (f"{layer}, {x.op}", column, _cell(x))]
    return _pivot("Layer", cells)


def _shapes(figures: Sequence[Figure]) -> Table:
    if len(ops := {x.op for x in figures}) > 1:
        raise FormatError(f"a table of shapes is for one op, so its marker must name one of {', '.join(sorted(ops))}")
    sizes = ((parse_shape(x.work), x) for x in figures)
    return _pivot("N x K", ((f"{size.n}x{size.k}", f"M = {size.m}", _cell(x)) for size, x in sizes))


def _means(figures: Sequence[Figure]) -> Table:
    """With a column for each M, or for the ranges that `linears` prints."""
    if figures[0].section == "linears":
        groups = linear_means(figures)
    else:
        groups = {}
        for op in dict.fromkeys(x.op for x in figures):
            own = [x for x in figures if x.op == op]
            (curve,) = plot.curves(own).values()
            by_m = {str(m): mean for m, mean in curve.items()} | {"any": geometric_mean(x.speedup for x in own)}
            groups[op] = Means(by_m, min(own, key=lambda x: x.speedup))
    cells = [(op, f"M = {m}", f"{mean:.2f}") for op, (by_m, _) in groups.items() for m, mean in by_m.items()]
    cells += [(op, "Worst shape", f"{worst.speedup:.2f} at {worst.work}") for op, (_, worst) in groups.items()]
    return _pivot("Weights", cells)


def _tokens(figures: Sequence[Figure]) -> Table:
    """For `generate`, whose ops are like "int4, token", and whose work is like "llama-3-8b, batch 8"."""
    table = [["Model", "Weights", "Tokens/s", "Baseline's", "Speed-up", *_TOKEN_PARTS]]
    found = {(x.work, x.op): x for x in figures}
    for (work, op), token in found.items():
        weights, _, what = op.partition(", ")
        if what == "token":
            rates = (f"{int(work.rpartition(' ')[2]) * 1e6 / us:.0f}" for us in (token.us, token.baseline_us))
            parts = (found.get((work, f"{weights}, {part}")) for part in _TOKEN_PARTS.values())
            table.append([work, weights, *rates, f"{token.speedup:.2f}", *(_cell(x) if x else "" for x in parts)])
    return table


def _environment(figures: Sequence[Figure]) -> Table:
    keys = {"commit": "Commit", "gpu": "GPU", "driver": "Driver", "cores": "Cores", "transformers": "transformers"}
    values = (sorted({str(x.environment[key]) for x in figures if key in x.environment}) for key in keys)
    return [list(keys.values()), [" and ".join(each) for each in values]]


_VIEWS: dict[str, Callable[[Sequence[Figure]], Table]] = {
    "rows": _rows,
    "layers": _layers,
    "shapes": _shapes,
    "means": _means,
    "tokens": _tokens,
    "environment": _environment,
}


def _read(paths: Sequence[Path]) -> list[Figure]:
    """The figures, if all are of one card and one commit. Of two for the same work, the later counts."""
    files = {path: results.read(path) for path in paths}
    for key, what in {"gpu": "card", "commit": "commit"}.items():
        sources = {x.environment.get(key): path for path, figures in files.items() for x in figures}
        if None in sources:
            raise FormatError(f"a figure in {sources[None]} does not name its {what}; scripts/measure records it")
        if len(sources) > 1:
            listed = "; ".join(f"{value} in {path}" for value, path in sources.items())
            raise FormatError(f"the figures are from more than one {what}: {listed}")
    figures = list({(x.section, x.op, x.work): x for own in files.values() for x in own}.values())
    if (commit := str(figures[0].environment["commit"])).endswith(DIRTY):
        raise FormatError(f"the figures are from {commit}, which had uncommitted changes; commit, and measure again")
    return figures


def _chosen(figures: Sequence[Figure], sections: str, op: str, user: str) -> list[Figure]:
    """Raises FormatError if there are none, or the page would keep figures of another commit."""
    chosen = []
    for section in sections.split(","):
        if not (own := [x for x in figures if x.section == section and op in ("", x.op)]):
            raise FormatError(f"there are no figures for {user}; `scripts/measure --list` shows what is left to run")
        chosen += own
    return chosen


def _rewritten(page: str, figures: Sequence[Figure]) -> str:
    def block(found: re.Match[str]) -> str:
        marker, view, sections, op = found.groups()
        if view not in _VIEWS:
            raise FormatError(f"{marker} asks for {view}, which is not one of {', '.join(_VIEWS)}")
        heading, *rows = _VIEWS[view](_chosen(figures, sections, op, marker))
        lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
        return "\n".join([marker, "", lines[0], "|---" * len(heading) + "|", *lines[1:], "", _END])

    text, count = _BLOCK.subn(block, page)
    if not count or not count == page.count(_START) == page.count(_END):
        raise FormatError(f"each table needs a line `{_START} VIEW SECTIONS [OP] -->` before it, and `{_END}` after it")
    return text


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--docs",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=ROOT / "docs",
    help="The folder with benchmarks.md and speedup.svg. Default: docs.",
)
def update_figures(files: Sequence[Path], docs: Path) -> None:
    """Rewrite the marked tables of benchmarks.md, and speedup.svg, from FILES. Default: build/measure/*.jsonl."""
    if not (files := files or sorted(RESULTS.glob("*.jsonl"))):
        raise click.UsageError(f"{RESULTS} has no figures; run scripts/measure, or name the files")
    page, picture = docs / "benchmarks.md", docs / "speedup.svg"
    try:
        figures = _read(files)
        text = _rewritten(page.read_text(encoding="utf-8"), figures)
        plot.check(picture)
        plot.draw(_chosen(figures, _PLOTTED, "", f"the plot, which is of `{_PLOTTED}`"), picture)
        page.write_text(text, encoding="utf-8")
    except (CutlassBackendError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Rewrote {text.count(_END)} tables in {page}, and {picture}")


if __name__ == "__main__":
    update_figures()
