"""Tables on stdout, and progress on stderr."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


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
