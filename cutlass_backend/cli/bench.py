"""`bench`."""

import pkgutil
from functools import partial

import click

from cutlass_backend.bench.report import Options
from cutlass_backend.bench.shapes import SUITE
from cutlass_backend.cli.display import progress, show_table
from cutlass_backend.cli.gpu import require_gpu
from cutlass_backend.cli.kernel import dtype_option
from cutlass_backend.cli.params import Shape
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.spec import DType, Problem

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
    "host": "host:run",
    "startup": "startup:run",
    "model": "model:run",
    "repro": "standalone:run",
}


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice([*_SECTIONS, "all"], case_sensitive=False))
@click.option("--shape", "shapes", type=Shape(), multiple=True, help="Repeatable. Default: mostly Llama-3-8B's.")
@dtype_option
@click.option("--rounds", type=click.IntRange(7, 1000), default=31, show_default=True, help="Rounds in a median.")
@click.option("--peers/--no-peers", default=True, help="Time others' quantised or sparse kernels too, which is slow.")
@click.option("--warm", is_flag=True, help="Compile for scaled-mm to fp8-linear first, in several processes at once.")
def bench(
    sections: tuple[str, ...], shapes: tuple[Problem, ...], dtype: DType, rounds: int, peers: bool, warm: bool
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
    host             host time per GEMM, against ATen
    startup          build time, and cold and warm compile time
    model            BERT-base's accuracy, and the kernels in its profile
    repro            standalone programs' times, against the sections above
    """
    click.echo(f"{require_gpu()}, {dtype}")
    names = list(_SECTIONS) if "all" in sections else list(sections) or ["kernels"]
    paths = {name: f"cutlass_backend.bench.{_SECTIONS[name]}" for name in names}
    options = partial(Options, shapes or SUITE, dtype, rounds, peers=peers)
    if warm:
        with progress() as announce:
            modules = [path.partition(":")[0] for path in paths.values()]
            pkgutil.resolve_name("cutlass_backend.bench.warm:warm")(modules, options(announce))
    failed = []
    for name, path in paths.items():
        try:
            with progress() as announce:
                report = pkgutil.resolve_name(path)(options(announce))
        except (CutlassBackendError, RuntimeError) as error:  # the latter are torch's
            if len(paths) == 1:
                raise
            click.echo(f"{name} failed: {error}", err=True)
            failed.append(name)
            continue
        show_table(report.title, report.columns, report.rows)
        for line in report.summary:
            click.echo(line)
    if failed:
        raise CutlassBackendError(f"these sections failed: {', '.join(failed)}")
