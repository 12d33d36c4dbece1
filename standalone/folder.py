"""Writes a self-contained folder: a kernel, the program that runs it, and the headers and Makefile to rebuild both."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cutlass_backend import log, standalone, templates
from cutlass_backend.errors import FolderError
from cutlass_backend.jit import build, cache, command, keys, locate
from cutlass_backend.jit.build import NvrtcSources, Sources
from cutlass_backend.kernels import registry
from cutlass_backend.standalone import manifest, runner
from cutlass_backend.standalone.manifest import Case, Tensor

_MAX_NAME = 200  # leaves room for the shape in a file name
_LICENCE_NAMES = ("LICENSE*", "License*", "EULA.txt")
_CCCL_TERMS = "Apache-2.0 with the LLVM exception (https://llvm.org/LICENSE.txt)"
_TOOLKIT_DEPTH = 4  # from targets/x86_64-linux/include/cccl up to a toolkit's root


def write(case: Case, directory: Path, *, force: bool = False) -> Path:
    """Writes the folder, and returns the program's path.

    `force` replaces files of the same names and leaves the rest. A failed build writes nothing.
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
        **{f"runner/{path.name}": path for path in runner.SOURCES.iterdir() if path != runner.WORKER_MAIN},
        **_header_files(sources),
        **_project_files(case, sources, bool(case.tensors[0].write) or (directory / case.tensors[0].file).exists()),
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
    """Creates a folder under `root`, with a name that no earlier run or other rank has. Raises FolderError."""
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
    """Removes any file at `path`: writing in place would follow a link, and fail on a running program."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


@contextmanager
def _writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FolderError(f"cannot write to {error.filename or directory}: {error.strerror or error}") from error


class _Origin(NamedTuple):
    name: str
    root: Path
    package: str | None = None  # on PyPI
    terms: str = ""


def _header_files(sources: Sources) -> dict[str, Path | bytes]:
    """Every included header and NVIDIA's licences, as a file to copy or its content, by path in the folder."""
    origins = [  # CCCL may lie inside CUDA's directory, so it is tried first
        _Origin("plugin", templates.ROOT),
        _Origin(
            "cutlass",
            locate.cutlass_headers(),
            "nvidia_cutlass",
            "BSD-3-Clause (https://spdx.org/licenses/BSD-3-Clause.html)",
        ),
        _Origin("cccl", locate.cccl_headers(), "nvidia_cuda_cccl", _CCCL_TERMS),
        _Origin(
            "cuda", locate.cuda_headers(), "nvidia_cuda_runtime", "NVIDIA's EULA (https://docs.nvidia.com/cuda/eula)"
        ),
    ]
    files: dict[str, Path | bytes] = {}
    for path in _included(sources):
        if origin := next((origin for origin in origins if path.is_relative_to(origin.root)), None):
            files[f"include/{origin.name}/{path.relative_to(origin.root)}"] = path
    for origin in origins[1:]:
        if not any(name.startswith(f"include/{origin.name}/") for name in files):
            continue
        texts = [path.read_bytes() for path in dict.fromkeys(_licences(origin))]
        notice = f"The headers in include/{origin.name} are under {origin.terms}, and the notices that they carry.\n"
        files[f"licenses/{origin.name}.txt"] = b"\n".join([notice.encode(), *texts])
    return files


def _included(sources: Sources) -> set[Path]:
    searches = [(text, sources.search_path()) for text in sources.files.values()]
    searches += [(path.read_text(encoding="utf-8"), locate.search_path()) for path in runner.SOURCES.iterdir()]
    return {Path(path) for text, search_path in searches for path in keys.headers(text, search_path)}


def _licences(origin: _Origin) -> Iterator[Path]:
    """The licence files of the wheel that installed these headers, and those at the top of their own tree."""
    for depth, parent in enumerate(origin.root.resolve().parents):
        wheels = [*parent.glob(f"{origin.package}*.dist-info"), *parent.glob(f"dist-info/{origin.package}*")]
        is_package_root = parent.name in ("site-packages", "dist-packages")
        own = [parent, parent / origin.name] if depth < _TOOLKIT_DEPTH and not is_package_root else []
        directories = [*own, *wheels, *(wheel / "licenses" for wheel in wheels)]
        found = [path for each in directories for name in _LICENCE_NAMES for path in each.glob(name) if path.is_file()]
        yield from found
        if wheels or is_package_root:
            return


def _project_files(case: Case, sources: Sources, has_tensors: bool) -> dict[str, Path | bytes]:
    """The Makefile, the README and what they need, as a file to copy or its content, by path in the folder."""
    is_nvrtc = isinstance(sources, NvrtcSources)
    compiler = locate.nvrtc() if is_nvrtc else locate.nvcc().resolve()
    context = {
        "case": case,
        "sources": sources,
        "has_tensors": has_tensors,
        "nvcc_host": build.nvcc_host_flags(),
        "words": _words,
        "runner_flags": runner.FLAGS,
        "link_flags": command.flags(command.program_directories(locate.cxx_compiler())),
        "compiler": "nvrtc" if is_nvrtc else "nvcc",
        "compiler_directory": _literal("".join(map(str, command.usable([compiler.parent])))),
    }
    project: dict[str, Path | bytes] = {
        "Makefile": os.fsencode(templates.render_from(standalone.ROOT, "Makefile.jinja", **context)),  # it holds paths
        "README.md": templates.render_from(standalone.ROOT, "README.md.jinja", **context).encode(),
    }
    if is_nvrtc:
        project |= {"nvrtc_compile.c": standalone.ROOT / "nvrtc_compile.c", ".built-by-nvrtc": b""}
    return project


def _words(words: Iterable[str]) -> str:
    """Quotes words for the shell, and then for a Makefile variable."""
    return _literal(shlex.join(words))


def _literal(text: str) -> str:
    """Escapes text for make, which reads each pair of backslashes before a `#` as one."""
    return re.sub(r"(\\*)#", r"\1\1\\#", text.replace("$", "$$"))
