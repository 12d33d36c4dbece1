"""Parses what users type."""

import re
from typing import Any

import click

from cutlass_backend.errors import SpecError
from cutlass_backend.spec import Problem
from cutlass_backend.spec.tags import Tag

_EXTENT = r"\s*(\d{1,10})\s*"
_BY = "[xX,\N{MULTIPLICATION SIGN}]"
_SHAPE = re.compile(f"{_BY.join([_EXTENT] * 3)}(?:{_BY}{_EXTENT})?", re.ASCII)


class Shape(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "MxNxK"

    def __init__(self, takes_batches: bool = False) -> None:
        self._takes_batches = takes_batches

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Problem:
        match = _SHAPE.fullmatch(str(value))
        sizes = [int(size) for size in match.groups() if size] if match else []
        if not (sizes and all(sizes)) or len(sizes) > 3 + self._takes_batches:
            self.fail(f"{value!r} is not three positive sizes, as in 16x4096x4096", param, ctx)
        return Problem(*sizes)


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
