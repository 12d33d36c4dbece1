"""The Makefile and the README of a folder."""

import re
import shlex
from collections.abc import Iterable

from cutlass_backend import standalone, templates
from cutlass_backend.standalone import runner
from cutlass_backend.standalone.case import Case
from cutlass_backend.toolchain import linking, locate
from cutlass_backend.toolchain.build import Sources


def render(case: Case, sources: Sources, has_tensors: bool) -> dict[str, str]:
    nvrtc = locate.nvrtc()
    context = {
        "case": case,
        "sources": sources,
        "has_tensors": has_tensors,
        "words": _words,
        "runner_flags": runner.FLAGS,
        "link_flags": linking.flags(linking.program_directories(locate.cxx_compiler())),
        "nvrtc_directory": _literal("".join(map(str, linking.usable([nvrtc.parent])))),
        "nvrtc_library": f"libnvrtc.so.{locate.nvrtc_version().partition('.')[0]}",
    }
    return {
        name: templates.render_from(standalone.ROOT, f"{name}.jinja", **context) for name in ("Makefile", "README.md")
    }


def _words(words: Iterable[str]) -> str:
    """Quoted for the shell, inside a variable of make's."""
    return _literal(shlex.join(words))


def _literal(text: str) -> str:
    """Before a `#`, make reads each pair of backslashes as one."""
    return re.sub(r"(\\*)#", r"\1\1\\#", text.replace("$", "$$"))
