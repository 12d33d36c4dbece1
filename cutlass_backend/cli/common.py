"""What the commands share: options and their parsers, the check for a GPU, tables on stdout and progress on stderr."""

import codecs
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.spec import Arch, DType, Family, Problem, WeightType
from cutlass_backend.spec.ops import Op
from cutlass_backend.spec.shapes import parse_shape
from cutlass_backend.spec.tags import Tag, quoted

_NO_GPU = "found no usable NVIDIA GPU or driver; `nvidia-smi` must list a GPU, and a driver for CUDA {}"
_NO_CUDA = "was built without CUDA; install a CUDA build"


class Shape(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "MxNxK"

    def __init__(self, takes_batches: bool = False) -> None:
        self._takes_batches = takes_batches

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Problem:
        try:
            problem = parse_shape(str(value))
        except SpecError as error:
            self.fail(str(error), param, ctx)
        if problem.batches > 1 and not self._takes_batches:
            self.fail(f"{quoted(value)} is not three positive sizes, as in 16x4096x4096", param, ctx)
        return problem


class TagChoice(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, *allowed: Tag) -> None:
        self._allowed = allowed
        self.name = "|".join(allowed)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{self.name}]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Tag:
        try:
            tag = type(self._allowed[0])(value)
        except SpecError:
            tag = None
        if tag is None or tag not in self._allowed:
            self.fail(f"{quoted(value)} is not one of {', '.join(self._allowed)}", param, ctx)
        return tag


dtype_option = click.option("--dtype", type=TagChoice(DType.BF16, DType.FP16), default="bf16", show_default=True)
op_option = click.option("--op", type=TagChoice(*Op), default="dense", show_default=True)
arch_option = click.option("--arch", type=TagChoice(*Arch), default="sm90", show_default=True)
bias_option = click.option("--bias", is_flag=True, help="Add a bias of N elements.")
family_option = click.option("--family", type=TagChoice(*Family), help="Default: lean, where it has a kernel.")
activations_option = click.option(
    "--activations", type=TagChoice(WeightType.INT8, WeightType.FP8), help="Quantise activations, for 8-bit weights."
)


def is_given(option: str) -> bool:
    """Whether the user gave this option of the current command, rather than leave it at its default."""
    return click.get_current_context().get_parameter_source(option) is not ParameterSource.DEFAULT


def require_gpu() -> str:
    """Describes the current GPU. Raises UnsupportedError, with the reason, if it cannot run our kernels."""
    import torch

    from cutlass_backend.runtime.device import gpu_of

    if not torch.cuda.is_available():
        reason = _NO_GPU.format(torch.version.cuda) if torch.version.cuda else _NO_CUDA
        raise UnsupportedError(f"torch {torch.__version__} {reason}")
    arch = gpu_of(torch.device("cuda")).arch
    return f"{torch.cuda.get_device_name()} with {arch} kernels, torch {torch.__version__}, CUDA {torch.version.cuda}"


def configure_output() -> None:
    """Lets any text be printed in any locale, and a path as the bytes that name it."""
    codecs.register_error("cutlass_backend.escape", _escape)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # click would switch an ASCII stream to UTF-8 itself, with "?" for each accent in a path.
            encoding = "utf-8" if codecs.lookup(stream.encoding).name == "ascii" else stream.encoding
            stream.reconfigure(encoding=encoding, errors="cutlass_backend.escape")


def _escape(error: Any) -> tuple[str | bytes, int]:
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.lookup_error("backslashreplace")(error)


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 400  # a file or a pipe gets each row on one line
    console.print(Text(f"\n{title}", style="bold"), table)


@contextmanager
def progress(*, spinner_only: bool = False) -> Iterator[Callable[[str], None]]:
    """Yields a function that announces each step: by a spinner on a terminal, and by a line elsewhere."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda step: status.update(Text(step))
    else:
        console.quiet = spinner_only
        yield lambda step: console.print(Text(step), soft_wrap=True)
