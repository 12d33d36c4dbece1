"""`compare`."""

from math import isnan
from pathlib import Path

import click

from cutlass_backend.bench import changes, results
from cutlass_backend.cli.display import show_table
from cutlass_backend.errors import CutlassBackendError, FormatError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("old", type=_FILE)
@click.argument("new", type=_FILE)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 100),
    default=3,
    show_default=True,
    help="The least slowdown that counts, in per cent. Noisy figures are allowed more.",
)
def compare(old: Path, new: Path, tolerance: float) -> None:
    """Compare two files from `bench --json`.

    Exits with 1 if a speed-up fell by more than noise explains, or a dtype changed.
    """
    if isnan(tolerance):
        raise click.BadParameter("nan is not a number", param_hint="'--tolerance'")
    try:
        before, after = results.read(old), results.read(new)
    except FormatError as error:
        raise click.UsageError(str(error)) from None
    found = list(changes.between(before, after, tolerance / 100))
    if not (shared := sum(bool(change.old and change.new) for change in found)):
        raise click.UsageError(f"{old} and {new} have no work in common; run the same sections and shapes")

    if rows := [_row(change) for change in found if change.findings]:
        show_table("Changes", ["section", "op", "work", "old speed-up", "new speed-up", "finding"], rows)
    for line in changes.in_environment(before, after):
        click.echo(f"The environment differs in {line}")
    if regressions := sum(change.is_regression for change in found):
        raise CutlassBackendError(f"{regressions} of {shared} figures regressed")
    click.echo(f"None of {shared} figures regressed")


def _row(change: changes.Change) -> list[str]:
    figure = change.new or change.old
    assert figure
    speedups = (f"{each.speedup:.3f}" if each else "" for each in (change.old, change.new))
    return [figure.section, figure.op, figure.work, *speedups, "; ".join(change.findings)]
