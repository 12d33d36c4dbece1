"""Tables on stdout, and progress on stderr."""

import codecs
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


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
    """Gives a function that announces each step: by a spinner on a terminal, and by a line elsewhere."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda step: status.update(Text(step))
    else:
        console.quiet = spinner_only
        yield lambda step: console.print(Text(step), soft_wrap=True)
