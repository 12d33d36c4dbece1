"""`render` and `build`, which describe a kernel with the same options."""

import functools
from collections.abc import Callable

import click

from cutlass_backend import families
from cutlass_backend.cli.display import progress
from cutlass_backend.cli.params import Shape, TagChoice
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import Arch, DType, GemmSpec, Gpu, Kernel, Problem, WeightType
from cutlass_backend.spec.epilogue import linear_epilogue
from cutlass_backend.spec.weights import usual_format

dtype_option = click.option("--dtype", type=TagChoice(DType.BF16, DType.FP16), default="bf16", show_default=True)


def _choice(*names: str) -> "click.Choice[str]":
    return click.Choice(names, case_sensitive=False)


def _kernel_options(command: Callable[[Kernel], None]) -> Callable[..., None]:
    """Hands the command the kernel that the cost model ranks first."""

    @click.option("--op", type=_choice("dense", "int8", "int4", "fp8", "sparse"), default="dense", show_default=True)
    @click.option("--shape", type=Shape(), required=True, help="The size of x[M,K] @ w[N,K].T to pick a kernel for.")
    @dtype_option
    @click.option("--arch", type=TagChoice(*Arch), default="sm90", show_default=True)
    @click.option("--bias", is_flag=True, help="Add a bias of N elements.")
    @click.option("--family", type=_choice("lean", "stock"), default="lean", show_default=True)
    @click.option("--activations", type=_choice("int8", "fp8"), help="Quantise activations, for 8-bit weights.")
    @functools.wraps(command)
    def with_kernel(
        op: str, shape: Problem, dtype: DType, arch: Arch, bias: bool, family: str, activations: str | None
    ) -> None:
        if activations and op not in (activations, "sparse"):
            raise UnsupportedError(f"--activations {activations} needs --op {activations}")
        if activations:
            raise UnsupportedError(
                f"this release has no kernels for {activations} activations; leave out --activations"
            )
        if family != "lean":
            raise UnsupportedError(f"this release has no {family} kernels; use --family lean")
        epilogue = linear_epilogue(dtype if bias else None)
        weights = None if op in ("dense", "sparse") else usual_format(WeightType(op), dtype)
        spec = GemmSpec(dtype, epilogue=epilogue, weights=weights, sparse=op == "sparse")
        command(families.candidates(spec, shape, Gpu(arch))[0])

    return with_kernel


@click.command()
@_kernel_options
def render(kernel: Kernel) -> None:
    """Print a kernel's source. Needs no GPU."""
    click.echo("\n".join(families.render(kernel).files.values()), nl=False)


@click.command()
@_kernel_options
def build(kernel: Kernel) -> None:
    """Build a kernel, and print its library's path. Needs no GPU."""
    with progress() as announce:
        announce(f"building {kernel.name}")
        library = families.build(kernel)
    click.echo(library)
