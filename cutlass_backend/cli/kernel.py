"""`render`, `build` and `repro`, which describe a kernel with the same options."""

from collections.abc import Callable
from typing import Any

import click

from cutlass_backend import reproduce
from cutlass_backend.cli.common import (
    Shape,
    activations_option,
    arch_option,
    bias_option,
    dtype_option,
    family_option,
    is_given,
    op_option,
    progress,
)
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Arch, DType, Family, Gpu, Problem
from cutlass_backend.spec.ops import usual_spec

_shape_option = click.option(
    "--shape", type=Shape(takes_batches=True), help="The size of x[M,K] @ w[N,K].T to pick a kernel for."
)


def _kernel_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [op_option, _shape_option, dtype_option, arch_option, bias_option, family_option, activations_option]
    for option in reversed(options):
        command = option(command)
    return command


def _top_kernel(
    op: str, shape: Problem | None, dtype: DType, arch: Arch, bias: bool, family: Family | None, activations: str | None
) -> Kernel:
    """The kernel that the cost model ranks first."""
    if shape is None:
        raise click.UsageError("Missing option '--shape'.")
    if shape.batches > 1:
        raise click.UsageError(
            "--shape takes three positive sizes; a fourth is only for repro of a batched or grouped --kernel."
        )
    spec = usual_spec(op, dtype, bias=bias, activations=activations, target=(arch, family))
    chosen = registry.serving(spec, shape, arch, family)[0]
    return registry.candidates(spec, shape, Gpu.portable(arch), family=chosen)[0]


@click.command()
@_kernel_options
def render(**options: Any) -> None:
    """Print a kernel's source. Needs no GPU."""
    files = registry.render(_top_kernel(**options)).files
    click.echo("\n".join(text for name, text in files.items() if name.endswith((".cu", ".c"))), nl=False)


@click.command()
@_kernel_options
def build(**options: Any) -> None:
    """Build a kernel, and print its library's path. Needs no GPU."""
    kernel = _top_kernel(**options)
    with progress() as announce:
        announce(f"building {kernel.name}")
        library = registry.build(kernel)
    click.echo(library)


@click.command()
@click.option("--out", type=click.Path(), required=True, metavar="DIR", help="The folder to write.")
@click.option("--kernel", "name", metavar="NAME", help="A name from the AUTOTUNE table or the profiler.")
@_kernel_options
@click.option("--seed", type=click.IntRange(0, reproduce.MAX_SEED), default=0, help="For the operands.")
@click.option("--force", is_flag=True, help="Write into a folder that is not empty.")
def repro(out: str, name: str | None, seed: int, force: bool, **options: Any) -> None:
    """Write a C++ program that runs, checks and times a kernel, and print its path. Needs no GPU.

    With --kernel, the shape is the one that it was tuned at, unless --shape gives another.
    For a batched or grouped kernel that may be MxNxKxBATCHES, or MxNxKxGROUPS.
    """
    given = [option for option in options if option != "shape" and is_given(option)]
    if name is not None and given:
        raise click.UsageError(f"--kernel already says what --{given[0]} would; give one or the other.")
    kernel = _top_kernel(**options) if name is None else name
    with progress(spinner_only=True) as announce:
        announce("building")
        program = reproduce.repro(kernel, out, shape=options["shape"], seed=seed, force=force)
    click.echo(program)
