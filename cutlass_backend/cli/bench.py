"""The commands that measure speed: `bench`, `compare` and `demo`."""

import os
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import isnan
from pathlib import Path
from typing import Any

import click

from cutlass_backend import settings
from cutlass_backend.bench import plot, results
from cutlass_backend.bench.report import (
    BYTES_PER_WEIGHT,
    DEMO_EPS,
    DEMO_LINEARS,
    DEMO_TOKENS,
    DEMO_WIDTH,
    SUITE,
    Generation,
    Options,
    Report,
    Weights,
)
from cutlass_backend.cli.common import Shape, dtype_option, is_given, progress, require_gpu, show_table
from cutlass_backend.errors import CutlassBackendError, FormatError, LaunchError, UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import DType, Epilogue, GemmSpec, Gpu, Problem, Prologue
from cutlass_backend.spec.tags import quoted

_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_SECTIONS = {  # each one's function in cutlass_backend.bench, which is imported only to run it, since it needs torch
    "kernels": "kernels:dense",
    "linears": "linears:every_format",
    "int4": "kernels:int4",
    "int8": "kernels:int8",
    "fp8": "kernels:fp8",
    "sparse": "kernels:sparse",
    "sparse-fp8": "kernels:sparse_fp8",
    "sparse-fp8-fast": "kernels:sparse_fp8_fast",
    "block-fp8": "kernels:block_scaled",
    "scaled-mm": "aten:scaled_mm",
    "bmm": "aten:bmm",
    "fusion": "fusion:epilogues",
    "gated": "fusion:gated",
    "fp8-linear": "fusion:fp8_linear",
    "norms": "fusion:norms",
    "diffusion": "diffusion:block_time",
    "package": "package:against_compile",
    "moe": "moe:layers",
    "families": "kernels:families",
    "compiled": "compiled:against_eager",
    "dynamic": "compiled:symbolic_m",
    "dynamic-int4": "compiled:symbolic_m_int4",
    "untuned": "kernels:untuned",
    "tuned": "kernels:tuned",
    "invariant": "kernels:invariant",
    "host": "compiled:host_time",
    "host-layers": "compiled:layers_host_time",
    "build": "builds:one_core",
    "startup": "startup:compile_time",
    "model": "compiled:bert",
    "models": "models:step_time",
    "models-startup": "models:compile_time",
    "generate": "generate:wall_clock",
    "generate-startup": "startup:generate",
    "eager-startup": "startup:eager",
    "training-startup": "startup:training",
    "repro": "kernels:repro",
}
_ON_LANGUAGE_MODELS = {"generate", "generate-startup", "eager-startup"}
_WITHOUT_M = {"host", "host-layers", "build", "startup", "model", "models", "models-startup", "repro"}
_WITHOUT_M |= {*_ON_LANGUAGE_MODELS, "training-startup", "diffusion", "package"}
_USUAL = Generation()
_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_STORED = Epilogue.acc().apply("to_bf16")
_DEMO_SPECS = {
    "qkv": GemmSpec(DType.BF16, prologue=Prologue(eps=DEMO_EPS)),
    "out": GemmSpec(DType.BF16),  # its residual is added in the next prologue
    "up": GemmSpec(DType.BF16, prologue=Prologue(adds_residual=True, eps=DEMO_EPS), epilogue=_STORED.apply("gelu")),
    "down": GemmSpec(DType.BF16, epilogue=_STORED + Epilogue.input(0, "full", DType.BF16)),
}


class _Weights(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "FORMAT[@BATCH]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Weights:
        found = re.fullmatch(r"([^@]+)(?:@([1-9][0-9]{0,8}))?", str(value).lower())
        if not found or found[1] not in BYTES_PER_WEIGHT:
            self.fail(f"{quoted(value)} is not one of {', '.join(BYTES_PER_WEIGHT)}, alone or as in int4@8", param, ctx)
        return Weights(found[1], int(found[2]) if found[2] else None)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice([*_SECTIONS, "all"], case_sensitive=False))
@click.option("--shape", "shapes", type=Shape(), multiple=True, help="Repeatable. Default: mostly Llama-3-8B's.")
@dtype_option
@click.option("--rounds", type=click.IntRange(7, 1000), default=31, show_default=True, help="Rounds in a median.")
@click.option(
    "--peers/--no-peers",
    default=True,
    help="Time others' quantised or sparse kernels too, and plain Inductor's first calls, which is slow.",
)
@click.option("--warm", is_flag=True, help="Compile for scaled-mm to diffusion first, in several processes at once.")
@click.option(
    "--model",
    "models",
    multiple=True,
    default=_USUAL.models,
    show_default=True,
    help="For generate: a default or qwen3-30b-a3b, with random weights, or a model's folder or Hub name. Repeatable.",
)
@click.option(
    "--weights",
    type=_Weights(),
    multiple=True,
    default=[each.name for each in _USUAL.weights],
    show_default=True,
    help=f"For generate: {', '.join(BYTES_PER_WEIGHT)}; int4@8 runs int4 at batch 8 alone. Repeatable.",
)
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(1),
    multiple=True,
    default=_USUAL.batches,
    show_default=True,
    help="For generate. Repeatable.",
)
@click.option("--cold", is_flag=True, help="For generate: compile one at a time, on empty caches, to time first calls.")
@click.option("--json", "json_file", type=_OUTPUT, help="Add the results to this file, as JSON lines for `compare`.")
@click.option("--commit", help="For --json: the commit that is being measured, to store with each figure.")
@click.option("--plot", "plot_file", type=_OUTPUT, help="Draw speed-up against M, as .png, .svg or .pdf.")
def bench(
    sections: tuple[str, ...],
    shapes: tuple[Problem, ...],
    dtype: DType,
    rounds: int,
    peers: bool,
    warm: bool,
    models: tuple[str, ...],
    weights: tuple[Weights, ...],
    batches: tuple[int, ...],
    cold: bool,
    json_file: Path | None,
    commit: str | None,
    plot_file: Path | None,
) -> None:
    """Measure speed on this GPU.

    \b
    kernels          our dense kernels against cuBLAS (the default)
    linears          five weight formats against cuBLAS, on three models' layers
    int4, int8, fp8  W4A16 and W8A16 kernels, against dense cuBLAS
    sparse           kernels for 2:4 weights, against dense cuBLAS
    sparse-fp8       the same in FP8; sparse-fp8-fast with fast accumulation
    block-fp8        block-scaled FP8 kernels, against dense cuBLAS
    scaled-mm        our FP8 kernels against torch._scaled_mm
    bmm              batched, TF32 and int8 kernels against ATen
    fusion           compiled bias + GELU, and bias + residual
    gated            compiled gate and up, and q, k and v, against Inductor
    fp8-linear       a compiled W8A8 layer in FP8, against cuBLAS
    norms            a residual add, RMSNorm and linears, against the unfused form
    diffusion        a diffusion transformer block, against plain torch.compile
    package          an int4 block from AOTInductor, against torch.compile
    moe              a layer of experts, against transformers' grouped_mm
    families         lean and stock kernels side by side; builds for minutes
    compiled         max-autotune with all three backends, against eager
    dynamic          a graph with symbolic M, against a static one
    dynamic-int4     the same for W4A16
    untuned          an eager call's untimed choice, against the tuned winner
    tuned            the autotuner's winners, against those of thorough timing
    invariant        batch-invariant kernels, against the usual winners
    host             host time per GEMM, against ATen
    host-layers      host time for 250 compiled int4 layers, against dense ones
    build            one kernel's build on one core, over a sample of the suite's
    startup          the cold and warm compile of one GEMM
    model            BERT-base's accuracy, and the kernels in its profile
    models           Llama and ViT, against Inductor's default and max-autotune
    models-startup   Llama's cold compile, as the layers grow tenfold
    generate         transformers' generate by the wall clock, against Inductor
    generate-startup a cold generate, later prompts, and further batch sizes
    eager-startup    a cold eager forward, and later prompts
    training-startup a cold training step of a small Llama
    repro            standalone programs' times, against the sections above

    generate-startup and eager-startup take the first --model and --weights.
    """
    names = list(_SECTIONS) if "all" in sections else list(dict.fromkeys(sections)) or ["kernels"]
    if not _ON_LANGUAGE_MODELS & set(names) and any(map(is_given, ["models", "weights", "batches"])):
        raise click.UsageError("--model, --weights and --batch are for generate, generate-startup and eager-startup")
    if "generate" not in names and (cold or any(each.batch for each in weights)):
        raise click.UsageError("--cold and --weights FORMAT@BATCH are for the generate section")
    _check_outputs(names, json_file, plot_file)
    gpu = "no GPU is used" if names == ["build"] else require_gpu()
    click.echo(f"{gpu}, {dtype}")

    from cutlass_backend.bench import harness
    from cutlass_backend.bench.warm import warm as warm_up

    generation = Generation(models, weights, batches, cold)
    options = partial(Options, shapes or SUITE, dtype, rounds, peers=peers, generation=generation)
    if warm:
        with progress() as announce:
            warm_up(names, options(announce))

    environment = harness.environment(gpu, rounds) | ({"commit": commit} if commit else {})
    failed: list[str] = []
    figures = []
    for name in names:
        for report in _run_section(name, options, is_alone=len(names) == 1):
            _show(name, report)
            failed += [name] * bool(report.failures and name not in failed)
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


def _run_section(name: str, options: Callable[[Callable[[str], None]], Options], is_alone: bool) -> Iterator[Report]:
    """A section returns one report, or yields each as soon as it is known.

    Where there are several sections, an error in one is only reported, so that the others still run.
    """

    def reports() -> Iterator[Report]:
        section = pkgutil.resolve_name(f"cutlass_backend.bench.{_SECTIONS[name]}")
        result = section(options(lambda step: announce(step)))
        yield from [result] if isinstance(result, Report) else result

    remaining = reports()
    try:
        while True:
            with progress() as announce:  # a new spinner each time, since it must be gone while a report is printed
                report = next(remaining, None)
            if report is None:
                return
            yield report
    except (CutlassBackendError, RuntimeError) as error:  # the latter are torch's
        if is_alone:
            raise
        yield Report("", [], failures=[str(error)])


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


@click.command()
@click.argument("old", type=_INPUT)
@click.argument("new", type=_INPUT)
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
    found = list(results.changes_between(before, after, tolerance / 100))
    if not (shared := sum(bool(change.old and change.new) for change in found)):
        raise click.UsageError(f"{old} and {new} have no work in common; run the same sections and shapes")

    if rows := [_change_row(change) for change in found if change.findings]:
        show_table("Changes", ["section", "op", "work", "old speed-up", "new speed-up", "finding"], rows)
    for line in results.environment_changes(before, after):
        click.echo(f"The environment differs in {line}")
    if regressions := sum(change.is_regression for change in found):
        raise CutlassBackendError(f"{regressions} of {shared} figures regressed")
    click.echo(f"None of {shared} figures regressed")


def _change_row(change: results.Change) -> list[str]:
    figure = change.new or change.old
    assert figure
    speedups = (f"{each.speedup:.3f}" if each else "" for each in (change.old, change.new))
    return [figure.section, figure.op, figure.work, *speedups, "; ".join(change.findings)]


@click.command()
def demo() -> None:
    """Compile a transformer block, and show how each GEMM was autotuned.

    Without a GPU, build the kernels for Hopper and run nothing.
    """
    click.echo(f"A transformer block of width {DEMO_WIDTH}, on {DEMO_TOKENS} tokens, in bf16.")
    try:
        click.echo(f"GPU: {require_gpu()}")
    except UnsupportedError as reason:
        _build_only()
        click.echo(f"\nNothing was run: {reason}.")
    else:
        _run_demo()


def block_kernels(gpu: Gpu) -> dict[str, list[Kernel]]:
    return {name: registry.candidates(_DEMO_SPECS[name], problem, gpu) for name, problem in DEMO_LINEARS.items()}


def _build_block(gpu: Gpu) -> dict[str, list[Kernel]]:
    layers = block_kernels(gpu)
    builds = registry.start_builds(kernel for kernels in layers.values() for kernel in kernels)
    with progress() as announce:
        for done, (kernel, library) in enumerate(builds.items()):
            announce(f"building {done + 1} of {len(builds)}: {kernel.name}")
            library.result()
    return layers


def _build_only() -> None:
    for name, kernels in _build_block(Gpu()).items():
        rows = [[kernel.name, registry.build(kernel).parent.name] for kernel in kernels]
        show_table(f"{name}, {DEMO_LINEARS[name]}", ["candidate", "cache entry"], rows)
    click.echo(f"\nEvery candidate was rendered and built; sources and libraries are under {settings.cache_dir()}.")


def _is_cublas(choice: str) -> bool:
    """Every choice of ours, fused or not, has "plugin_" in its name."""
    return "plugin_" not in choice


def _run_demo() -> None:
    from cutlass_backend.bench import compiled, harness
    from cutlass_backend.runtime.device import gpu_of

    _build_block(gpu_of(harness.DEVICE))
    with progress() as announce:
        announce("compiling the block, and timing the candidates")
        outcome = compiled.compile_demo_block()

    for name, problem in DEMO_LINEARS.items():
        if problem not in outcome.timings:
            raise LaunchError(f"our kernels did not compete for {name}; CUTLASS_BACKEND_VERBOSE=1 shows why")
        ranked = sorted(outcome.timings[problem].items(), key=lambda row: row[1])
        cublas_us = min(us for choice, us in ranked if _is_cublas(choice))
        rows = [
            [f"{choice} (cuBLAS)" if _is_cublas(choice) else choice, f"{us:.2f}", f"{cublas_us / us:.2f}x"]
            for choice, us in ranked
        ]
        show_table(f"{name}, {problem}", ["candidate", "us", "speed-up"], rows)
        click.echo(f" Winner: {rows[0][0]}, at {rows[0][2]} the speed of cuBLAS")
    click.echo(
        f"\nThe block matches eager: its error against float64 is {outcome.our_error:.1e}, "
        f"and eager's is {outcome.eager_error:.1e}.\n"
        f"The profiler saw our kernels on {len(outcome.launches)} of its {len(DEMO_LINEARS)} GEMMs."
    )
