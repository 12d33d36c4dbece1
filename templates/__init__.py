"""Jinja templates, which only instantiate, and the C++ headers that hold the logic."""

from pathlib import Path

import jinja2

ROOT = Path(__file__).resolve().parent

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ROOT),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **context: object) -> str:
    return _environment.get_template(template).render(context)
