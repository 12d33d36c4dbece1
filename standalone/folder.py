"""Writes a self-contained folder: the kernel, the program that runs it, and all that rebuilds them."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from cutlass_backend import log
from cutlass_backend.errors import FolderError
from cutlass_backend.jit import cache, command
from cutlass_backend.kernels import registry
from cutlass_backend.standalone import headers, manifest, project, runner
from cutlass_backend.standalone.case import Case, Tensor

_WORKERS_OWN = ("worker", "examination")
_MAX_NAME = 200  # leaves room for the shape in a file name


def write(case: Case, directory: Path, *, force: bool = False) -> Path:
    """The program's path. `force` replaces files of the same names and leaves the rest. A failed build writes nothing.

    Raises FolderError, UnsupportedError, ToolchainError, CacheError or BuildError.
    """
    with _writing(directory):
        if directory.exists() and any(directory.iterdir()) and not force:
            raise FolderError(f"{directory} is not empty; choose another folder, or force this one")

    sources = registry.render(case.kernel)
    kernel_build = registry.start_builds([case.kernel])[case.kernel]
    program = runner.build()
    library = kernel_build.result()

    files: dict[str, Path | bytes] = {
        **{name: text.encode() for name, text in sources.files.items()},
        **{f"runner/{path.name}": path for path in runner.SOURCES.iterdir() if path.stem not in _WORKERS_OWN},
        **headers.collect(sources),
        **project.files(case, sources, bool(case.tensors[0].write) or (directory / case.tensors[0].file).exists()),
        manifest.FILE: manifest.dumps(manifest.describe(case, sources)).encode(),
        # What was built comes last, so that make finds it up to date.
        **{name: library.with_name(name) for name in (command.LOG, *sources.products)},
        runner.PROGRAM: program,
    }
    with _writing(directory):
        add_operands(case, directory)
        _write_files(files, directory)
    return directory / runner.PROGRAM


def claim(root: Path, case: Case) -> Path:
    """A new folder under `root`. Those of earlier runs and of other ranks stay. Raises FolderError."""
    name = case.kernel.name
    name = name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{cache.digest(name)[:8]}"
    with _writing(root):
        root.mkdir(parents=True, exist_ok=True)
        for attempt in count(1):
            directory = root / (f"{name}-{case.problem}" + f"-{attempt}" * (attempt > 1))
            with suppress(FileExistsError):
                directory.mkdir()
                break
    log.info(f"writing {directory}")
    return directory


def add_operands(case: Case, directory: Path) -> None:
    for tensor in case.tensors:
        if not tensor.role.is_written:
            _write_values(tensor, directory)


def add_output(case: Case, directory: Path) -> None:
    """Adds what the kernel computed from captured operands, for the program to compare with."""
    with _writing(directory):
        described = json.loads((directory / manifest.FILE).read_text(encoding="utf-8"))
        for tensor, entry in zip(case.tensors, [*described["operands"], described["out"]], strict=True):
            if tensor.role.is_written:
                _write_values(tensor, directory)
                entry["file"] = tensor.file
        _write_files({manifest.FILE: manifest.dumps(described).encode()}, directory)


def empty(directory: Path) -> None:
    """Undoes a `write` that was not forced."""
    with _writing(directory):
        for path in directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _write_values(tensor: Tensor, directory: Path) -> None:
    if tensor.write:
        with open(_vacated(directory / tensor.file), "wb") as file:
            tensor.write(file)


def _write_files(files: Mapping[str, Path | bytes], directory: Path) -> None:
    for name, content in files.items():
        path = _vacated(directory / name)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            shutil.copyfile(content, path)
    if runner.PROGRAM in files:
        program = directory / runner.PROGRAM
        mode = program.stat().st_mode
        program.chmod(mode | (mode & 0o444) >> 2)


def _vacated(path: Path) -> Path:
    """Writing in place would follow a link, and fail on a program that is running."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


@contextmanager
def _writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FolderError(f"cannot write to {error.filename or directory}: {error.strerror or error}") from error
