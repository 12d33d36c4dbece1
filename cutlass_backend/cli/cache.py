"""The `cache` command and its subcommands."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import click
from rich.filesize import decimal as format_size

from cutlass_backend import settings
from cutlass_backend.cli.common import show_table
from cutlass_backend.jit import archive, inventory
from cutlass_backend.jit.cache import is_read_only
from cutlass_backend.jit.inventory import Item
from cutlass_backend.spec.tags import quoted

_NOUNS = {
    "stock": "stock description",
    inventory.TUNING: "tuning record",
    inventory.VALIDATIONS: "validation result",
    inventory.FAILURES: "failure folder",
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i)?)?(?:b|bytes?)?", re.ASCII)


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (found := _SIZE.fullmatch(" ".join(text.lower().replace("_", "").split()))):
        raise click.BadParameter(f"{quoted(text)} is not a size such as 500MB, 1.5GB or 2GiB")
    number, prefix, binary = found.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


@click.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """List, prune, export or import the cache."""
    if not context.invoked_subcommand:
        context.invoke(list_)


@cache.command("list")
@click.option("--kernels", is_flag=True, help="Name each kernel too, the latest used first.")
def list_(kernels: bool) -> None:
    """Show what the cache holds, and which kernels failed. This is the default."""
    items = inventory.items()
    groups = {name: [item for item in items if item.section == name] for name in inventory.SECTIONS}
    rows = [(name, str(len(group)), _size(group)) for name, group in {**groups, "total": items}.items()]
    show_table(f"{settings.cache_dir()}{' (read-only)' * is_read_only()}", ["section", "count", "size"], rows)
    if kernels:
        rows = [(inventory.kernel_name(x), _size([x]), _last_use(x)) for x in reversed(groups[inventory.KERNELS])]
        show_table("Kernels", ["kernel", "size", "last used"], rows)
    if failed := [_failure(item) for item in items if item.is_validation_failure]:
        show_table("Validation failures", ["kernel", "GPU", "driver", "problem", "cause"], failed)


@cache.command()
@click.option("--max-size", metavar="SIZE", callback=_parse_size, help="Shrink to this size, such as 2GB or 500MiB.")
@click.option(
    "--forget",
    type=click.Choice([inventory.TUNING, inventory.VALIDATIONS], case_sensitive=False),
    multiple=True,
    help="Remove all tuning records, or all validation results (verdicts), failures included.",
)
def prune(max_size: int | None, forget: Sequence[str]) -> None:
    """Remove unfinished builds, then the least recently used entries. Running jobs keep what they use."""
    drafts = inventory.clear_drafts()
    forgotten = [item for section in forget for item in inventory.forget(section)]
    outcome = inventory.Outcome() if max_size is None else inventory.shrink(max_size)
    removed = Counter(item.section for item in forgotten + outcome.removed) + Counter(drafts=drafts)
    click.echo(f"Removed {_summary(removed)}. The cache holds {_size(inventory.items())}.")
    if outcome.in_use:
        click.echo(f"Kept {_size(outcome.in_use)} that running processes use.")


@cache.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def export(file: Path, force: bool) -> None:
    """Write kernels, programs and records to FILE, a zip archive."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise click.UsageError(f"{file} is not a regular file")
    if os.path.lexists(file) and not force:
        raise click.UsageError(f"{file} exists; choose another name, or pass --force")
    click.echo(f"Exported {_summary(archive.export(Path(os.path.realpath(file))))} to {file}.")


@cache.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def import_(file: Path) -> None:
    """Add what an exported FILE holds. Its code will be run, so trust its source."""
    if not file.is_file():
        raise click.UsageError(f"{file} is not a regular file")
    click.echo(f"Added {_summary(archive.merge(file))} to {settings.cache_dir()}.")


def _size(items: Sequence[Item]) -> str:
    return format_size(sum(item.size for item in items))


def _last_use(item: Item) -> str:
    return f"{datetime.fromtimestamp(item.last_used):%Y-%m-%d %H:%M}"


def _summary(counts: Counter[str]) -> str:
    parts = (
        f"{count} {_NOUNS.get(name, name.removesuffix('s'))}{'s' * (count != 1)}" for name, count in counts.items()
    )
    return ", ".join(parts) or "nothing"


def _failure(item: Item) -> list[str]:
    result = item.record or {}
    failure = result["failure"] if isinstance(result["failure"], dict) else {}
    return [
        *(str(result.get(x)) for x in ("kernel", "gpu", "driver")),
        *(str(failure.get(x)) for x in ("problem", "cause")),
    ]
