"""`bench`."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from cutlass_backend.bench import plot, results
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.shapes import SUITE
from cutlass_backend.cli.display import progress, show_table
from cutlass_backend.cli.gpu import require_gpu
from cutlass_backend.cli.kernel import dtype_option
from cutlass_backend.cli.params import Shape
from cutlass_backend.errors import CutlassBackendError, FormatError
from cutlass_backend.spec import DType, Problem

_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_SECTIONS = {
    "kernels": "kernels:run",
    "int4": "mixed:int4",
    "int8": "mixed:int8",
    "fp8": "mixed:fp8",
    "sparse": "sparse:run",
    "sparse-fp8": "sparse:fp8",
    "sparse-fp8-fast": "sparse:fp8_fast",
    "scaled-mm": "scaled:run",
    "bmm": "batched:run",
    "fusion": "fusion:run",
    "gated": "gated:run",
    "fp8-linear": "fp8_linear:run",
    "families": "side_by_side:run",
    "compiled": "compiled:against_eager",
    "dynamic": "compiled:symbolic_m",
    "dynamic-int4": "compiled:symbolic_m_int4",
    "untuned": "untuned:run",
    "host": "host:run",
    "startup": "startup:run",
    "model": "model:run",
    "models": "models.speed:run",
    "models-startup": "models.startup:run",
    "repro": "standalone:run",
}
_WITHOUT_M = {"host", "startup", "model", "models", "models-startup", "repro"}


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice([*_SECTIONS, "all"], case_sensitive=False))
@click.option("--shape", "shapes", type=Shape(), multiple=True, help="Repeatable. Default: mostly Llama-3-8B's.")
@dtype_option
@click.option("--rounds", type=click.IntRange(7, 1000), default=31, show_default=True, help="Rounds in a median.")
@click.option("--peers/--no-peers", default=True, help="Time others' quantised or sparse kernels too, which is slow.")
@click.option("--warm", is_flag=True, help="Compile for scaled-mm to fp8-linear first, in several processes at once.")
@click.option("--json", "json_file", type=_OUTPUT, help="Add the results to this file, as JSON lines for `compare`.")
@click.option("--plot", "plot_file", type=_OUTPUT, help="Draw speed-up against M, as .png, .svg or .pdf.")
def bench(
    sections: tuple[str, ...],
    shapes: tuple[Problem, ...],
    dtype: DType,
    rounds: int,
    peers: bool,
    warm: bool,
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Measure speed on this GPU.

    \b
    kernels          our dense kernels against cuBLAS (the default)
    int4, int8, fp8  those for quantised weights, against dense cuBLAS
    sparse           those for 2:4 weights, against dense cuBLAS
    sparse-fp8       the same in FP8; sparse-fp8-fast with fast accumulation
    scaled-mm        our FP8 kernels against torch._scaled_mm
    bmm              batched, TF32 and int8 kernels against ATen
    fusion           compiled bias + GELU, and bias + residual
    gated            compiled gate and up, and q, k and v, against Inductor
    fp8-linear       a compiled layer with FP8 activations, against cuBLAS
    families         lean and stock kernels side by side; builds for minutes
    compiled         max-autotune with all three backends, against eager
    dynamic          a graph with symbolic M, against a static one
    dynamic-int4     the same with int4 weights
    untuned          an eager call's untimed choice, against the tuned winner
    host             host time per GEMM, against ATen
    startup          build time, and cold and warm compile time
    model            BERT-base's accuracy, and the kernels in its profile
    models           Llama and ViT, against Inductor's default and max-autotune
    models-startup   Llama's cold compile, as the layers grow tenfold
    repro            standalone programs' times, against the sections above
    """
    names = list(_SECTIONS) if "all" in sections else list(sections) or ["kernels"]
    _check_outputs(names, json_file, plot_file)
    click.echo(f"{(gpu := require_gpu())}, {dtype}")
    paths = {name: f"cutlass_backend.bench.{_SECTIONS[name]}" for name in names}
    options = partial(Options, shapes or SUITE, dtype, rounds, peers=peers)
    if warm:
        with progress() as announce:
            modules = [path.partition(":")[0] for path in paths.values()]
            pkgutil.resolve_name("cutlass_backend.bench.warm:warm")(modules, options(announce))

    environment = pkgutil.resolve_name("cutlass_backend.bench.environment:describe")(gpu, rounds)
    failed, figures = [], []
    for name, path in paths.items():
        report = _run(path, options, is_alone=len(paths) == 1)
        _show(name, report)
        failed += [name] * bool(report.failures)
        figures += (own := [replace(figure, section=name, environment=environment) for figure in report.figures])
        if json_file:
            with _writing(json_file):
                results.append(json_file, own)
    if plot_file and (figures or not failed):
        with _writing(plot_file):
            plot.draw(figures, plot_file)
    if failed:
        raise CutlassBackendError(f"these sections failed: {', '.join(failed)}")


def _check_outputs(names: list[str], json_file: Path | None, plot_file: Path | None) -> None:
    for path in filter(None, [json_file, plot_file]):
        if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise click.UsageError(f"{path} cannot be written, since its folder is missing or read-only")
    if json_file:
        try:
            results.check_appendable(json_file)
        except FormatError as error:
            raise click.UsageError(f"results are added only to a file of results, and {error}") from None
    if plot_file:
        plot.check(plot_file)
        if set(names) <= _WITHOUT_M:
            raise click.UsageError(f"there is no M to plot against in {', '.join(names)}")


def _run(path: str, options: Callable[[Callable[[str], None]], Options], is_alone: bool) -> Report:
    try:
        with progress() as announce:
            report: Report = pkgutil.resolve_name(path)(options(announce))
            return report
    except (CutlassBackendError, RuntimeError) as error:  # the latter are torch's
        if is_alone:
            raise
        return Report("", [], failures=[str(error)])


def _show(name: str, report: Report) -> None:
    if report.rows:
        show_table(report.title, report.columns, report.rows)
    for line in report.summary:
        click.echo(line)
    for failure in report.failures:
        click.echo(f"{name} failed: {failure}", err=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CutlassBackendError(f"{path} cannot be written: {error.strerror}") from None
