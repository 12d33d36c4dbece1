"""Builds the program in runner/. It is the same for every kernel, so the cache holds one."""

from functools import partial
from pathlib import Path

from cutlass_backend import cache, standalone
from cutlass_backend.toolchain import command, includes, linking, locate

PROGRAM = "repro"
FLAGS = ("-std=c++17", "-O2", "-pthread")
SOURCES = standalone.ROOT / "runner"
MAIN = SOURCES / "main.cpp"
_CACHE_SECTION = "runners"


def build() -> Path:
    """Raises ToolchainError, CacheError or BuildError."""
    compiler = locate.cxx_compiler()
    link_flags = linking.flags(linking.program_directories(compiler))
    main = MAIN.read_text()
    headers = includes.fingerprint(main, [SOURCES, *locate.search_path()])
    key = cache.digest(main, headers, FLAGS, link_flags, locate.compiler_version(*compiler), locate.host())
    line = [*compiler, str(MAIN), "-o", PROGRAM, *FLAGS, *locate.include_flags(), *link_flags, "-ldl"]
    return cache.find_or_create(_CACHE_SECTION, key, partial(command.run, line)) / PROGRAM
