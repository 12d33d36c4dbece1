"""The Makefile and the README of a folder."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from cutlass_backend import standalone, templates
from cutlass_backend.jit import command, locate, nvcc
from cutlass_backend.jit.build import Sources
from cutlass_backend.jit.nvrtc import NvrtcSources
from cutlass_backend.standalone import runner
from cutlass_backend.standalone.case import Case


def files(case: Case, sources: Sources, has_tensors: bool) -> dict[str, Path | bytes]:
    """Their content, or the file to copy."""
    is_nvrtc = isinstance(sources, NvrtcSources)
    compiler = locate.nvrtc() if is_nvrtc else locate.nvcc().resolve()
    context = {
        "case": case,
        "sources": sources,
        "has_tensors": has_tensors,
        "nvcc_host": nvcc.host_flags(),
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
    """Quoted for the shell, inside a variable of make's."""
    return _literal(shlex.join(words))


def _literal(text: str) -> str:
    """Before a `#`, make reads each pair of backslashes as one."""
    return re.sub(r"(\\*)#", r"\1\1\\#", text.replace("$", "$$"))
