"""Jinja templates, which only instantiate, and the C++ headers that hold the logic."""

from functools import cache
from pathlib import Path

import jinja2

ROOT = Path(__file__).resolve().parent


def render(template: str, **context: object) -> str:
    return render_from(ROOT, template, **context)


def render_from(directory: Path, template: str, /, **context: object) -> str:
    return _environment(directory).get_template(template).render(context)


@cache
def _environment(directory: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(directory),
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
