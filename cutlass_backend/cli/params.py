"""Parses what users type."""

import re
from typing import Any

import click

from cutlass_backend.errors import SpecError
from cutlass_backend.spec import Problem
from cutlass_backend.spec.tags import Tag

_EXTENT = r"\s*(\d{1,10})\s*"
_SHAPE = re.compile("[xX,\N{MULTIPLICATION SIGN}]".join([_EXTENT] * 3), re.ASCII)


class Shape(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "MxNxK"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Problem:
        match = _SHAPE.fullmatch(str(value))
        if not match or not all(map(int, match.groups())):
            self.fail(f"{value!r} is not three positive sizes, as in 16x4096x4096", param, ctx)
        return Problem(*map(int, match.groups()))


class TagChoice(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, *allowed: Tag) -> None:
        self._allowed = allowed
        self.name = "|".join(allowed)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{self.name}]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Tag:
        try:
            tag = type(self._allowed[0])(value)
        except SpecError:
            tag = None
        if tag is None or tag not in self._allowed:
            self.fail(f"{value!r} is not one of {', '.join(self._allowed)}", param, ctx)
        return tag
