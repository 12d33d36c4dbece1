"""`warm`, which builds, validates and tunes ahead of time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cutlass_backend import log, settings
from cutlass_backend.autotune import pins
from cutlass_backend.cli.common import (
    activations_option,
    arch_option,
    bias_option,
    dtype_option,
    is_given,
    op_option,
    progress,
    require_gpu,
    show_table,
)
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.jit import cache
from cutlass_backend.jit.inventory import TUNING
from cutlass_backend.kernels import Kernel
from cutlass_backend.spec import Arch, GemmSpec, Gpu
from cutlass_backend.spec.ops import usual_spec

if TYPE_CHECKING:  # they import torch, which `--help` should not wait for
    from cutlass_backend.autotune.jobs import Job
    from cutlass_backend.autotune.warming import Winner


def _parse_shapes(_context: click.Context, _option: click.Parameter, texts: Sequence[str]) -> list[pins.Shapes]:
    try:
        shapes = list(map(pins.Shapes.parse, texts))
    except SpecError as error:
        raise click.BadParameter(str(error)) from None
    if any(each.largest.batches > 1 for each in shapes):
        raise click.BadParameter("it takes three sizes; warm a batched GEMM from a recorded run")
    return shapes


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_parse_shapes,
    metavar="MxNxK",
    help="The size of x[M,K] @ w[N,K].T, where M may be * or 1-512. Repeat it for more.",
)
@op_option
@dtype_option
@bias_option
@activations_option
@click.option("--deterministic", is_flag=True, help="Prepare what deterministic mode runs.")
@arch_option
@click.option("--write-pins", type=click.Path(dir_okay=False, path_type=Path), help="Pin the winners in a new file.")
def warm(runs: Sequence[Path], shapes: Sequence[pins.Shapes], arch: Arch, write_pins: Path | None, **op: Any) -> None:
    """Build, validate and tune kernels ahead of time.

    A RUN is a file that a program wrote under CUTLASS_BACKEND_RECORD. Without a GPU of --arch, this only builds.
    """
    if not (runs or shapes):
        raise click.UsageError(f"Give a --shape, or a file that was written under {settings.record.variable}.")
    if not shapes and (given := next(filter(is_given, op), None)):
        raise click.UsageError(f"--{given} describes a --shape, and a recorded run describes its own GEMMs.")
    if write_pins and (write_pins.exists() or not write_pins.parent.is_dir()):
        raise click.UsageError(f"--write-pins needs a new file in a folder that exists, and {write_pins} is not one.")
    is_deterministic = op.pop("deterministic")
    spec = usual_spec(**op)
    gpu, obstacle = _target(arch)
    jobs = _jobs(runs, shapes, spec, gpu.arch, is_deterministic)
    if write_pins and obstacle:
        raise UnsupportedError(f"--write-pins needs a GPU to find the winners, and {obstacle}")
    cache.check_writable(TUNING)

    with progress() as announce, log.waiting(None):
        kernels, winners = _run(jobs, gpu, announce, is_tuned=not obstacle)
    ready = f"{len(kernels)} {gpu.arch} kernel{'s' * (len(kernels) != 1)} in {settings.cache_dir()}"
    if obstacle:
        click.echo(f"{ready}. They were only built, not validated or tuned, because {obstacle}.")
        return
    rows = [(str(x.shapes), x.kernel.name if x.kernel else pins.aten_name(x.spec)) for x in winners]
    show_table("Winners", ["M x N x K", "kernel"], dict.fromkeys(rows))
    click.echo(f"\n{ready}.")
    if write_pins:
        try:
            write_pins.write_text(pins.dumps((x.shapes, x.spec, x.kernel) for x in winners), encoding="utf-8")
        except OSError as error:
            raise click.UsageError(f"cannot write {write_pins}: {error.strerror}") from None
        click.echo(f"Set {settings.pins.variable}={write_pins} to keep these winners.")


def _jobs(
    runs: Sequence[Path], shapes: Sequence[pins.Shapes], spec: GemmSpec, arch: Arch, is_deterministic: bool
) -> list[Job]:
    from cutlass_backend.autotune import jobs, warming

    found = [job for run in runs for job in jobs.read(run)]
    found += [job for each in shapes for job in warming.jobs_for(spec, each, arch, is_deterministic)]
    if not found:
        raise SpecError(f"{runs[0]} holds no GEMMs")
    return list(dict.fromkeys(found))


def _run(
    jobs: Sequence[Job], gpu: Gpu, announce: Callable[[str], None], is_tuned: bool
) -> tuple[list[Kernel], list[Winner]]:
    import torch

    from cutlass_backend.autotune import warming
    from cutlass_backend.autotune.tuner import Tuner

    def report(verb: str, count: int, total: int, subject: str) -> None:
        announce(f"{verb} {count} of {total}: {subject}")

    announce("ranking kernels")
    tuners = [Tuner(job, gpu) for job in jobs]
    kernels = warming.build(tuners, report)
    if not is_tuned:
        return kernels, []
    return kernels, warming.tune_all(tuners, torch.device("cuda", torch.cuda.current_device()), report)


def _target(arch: Arch) -> tuple[Gpu, str | None]:
    """The GPU to pick kernels for, and why they cannot run here, if that is so."""
    import torch

    from cutlass_backend.runtime.device import gpu_of

    try:
        require_gpu()
    except UnsupportedError as reason:
        return Gpu.typical(arch), str(reason)
    gpu = gpu_of(torch.device("cuda"))
    if is_given("arch") and gpu.arch is not arch:
        return Gpu.typical(arch), f"this GPU runs {gpu.arch} kernels"
    return gpu, None
