"""The command group, and how failures reach the user."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from cutlass_backend import __version__
from cutlass_backend.cli.bench import bench, compare, demo
from cutlass_backend.cli.cache import cache
from cutlass_backend.cli.common import configure_output
from cutlass_backend.cli.doctor import doctor
from cutlass_backend.cli.kernel import build, render, repro
from cutlass_backend.cli.warm import warm
from cutlass_backend.errors import CutlassBackendError, FolderError, SettingError, SpecError, UnsupportedError
from cutlass_backend.kernels import registry

_PROGRAM = "cutlass-backend"


@click.group(
    commands=[demo, doctor, render, build, repro, bench, compare, warm, cache],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def _group() -> None:
    """CUTLASS GEMM kernels for torch.compile."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 2 for wrong usage and 1 for other failures."""
    configure_output()
    try:
        sys.exit(_group.main(arguments, _PROGRAM, standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        _fail(" ".join(error.format_message().split()), 2)
    except (FolderError, SettingError, SpecError, UnsupportedError) as error:
        _fail(str(error), 2)
    except CutlassBackendError as error:
        _fail(str(error), 1)
    except click.Abort:
        registry.cancel_builds()
        _fail("interrupted", 130)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"{_PROGRAM}: {message}", err=True)
    sys.exit(status)
