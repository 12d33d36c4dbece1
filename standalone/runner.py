"""Builds the programs in runner/. They are the same for every kernel, so the cache holds one of each."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from cutlass_backend import standalone
from cutlass_backend.jit import cache, command, keys, locate

PROGRAM, WORKER = "repro", "worker"
FLAGS = ("-std=c++17", "-O2", "-pthread")
# A first compile waits for the worker. At -O2 it would take half as long again to build, and check hardly sooner.
_WORKER_FLAGS = ("-std=c++17", "-O1", "-pthread", "-pipe")
SOURCES = standalone.ROOT / "runner"
MAIN, WORKER_MAIN = SOURCES / "main.cpp", SOURCES / "worker.cpp"


def build() -> Path:
    """Builds the `repro` program of a standalone folder. Raises ToolchainError, CacheError or BuildError."""
    key = keys.with_compiler("runners", _key(MAIN, FLAGS), _toolchain)
    return cache.find_or_create("runners", key, partial(_compile, MAIN, PROGRAM, FLAGS, command.local_flags)) / PROGRAM


def build_worker() -> Path:
    """Builds the validation worker. Its key omits the compiler, so a cache hit starts none. Raises as `build` does."""
    fill = partial(_compile, WORKER_MAIN, WORKER, _WORKER_FLAGS, command.portable_flags)
    return cache.find_or_create("workers", _key(WORKER_MAIN, _WORKER_FLAGS), fill) / WORKER


def has_worker() -> bool:
    """Whether the cache has it. Raises ToolchainError."""
    return cache.find("workers", _key(WORKER_MAIN, _WORKER_FLAGS)) is not None


def _key(main: Path, flags: Sequence[str]) -> str:
    text = main.read_text(encoding="utf-8")
    return keys.of(text, keys.fingerprint(text, [SOURCES, *locate.search_path()]), flags)


def _toolchain() -> object:
    compiler = locate.cxx_compiler()
    return locate.compiler_version(*compiler), command.local_flags(compiler)


def _compile(
    main: Path, name: str, flags: Sequence[str], link_flags: Callable[[Sequence[str]], list[str]], directory: Path
) -> None:
    compiler = locate.cxx_compiler()
    flags = [*flags, *locate.include_flags(), *link_flags(compiler), "-ldl"]
    command.run([*compiler, str(main), "-o", name, *flags], directory)
    (directory / name).chmod(0o700)  # whatever the umask
