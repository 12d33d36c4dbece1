"""Parses what users type."""

from typing import Any

import click

from cutlass_backend.errors import SpecError
from cutlass_backend.spec import Problem
from cutlass_backend.spec.shapes import parse_shape
from cutlass_backend.spec.tags import Tag, quoted


class Shape(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "MxNxK"

    def __init__(self, takes_batches: bool = False) -> None:
        self._takes_batches = takes_batches

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Problem:
        try:
            problem = parse_shape(str(value))
        except SpecError as error:
            self.fail(str(error), param, ctx)
        if problem.batches > 1 and not self._takes_batches:
            self.fail(f"{quoted(value)} is not three positive sizes, as in 16x4096x4096", param, ctx)
        return problem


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
            self.fail(f"{quoted(value)} is not one of {', '.join(self._allowed)}", param, ctx)
        return tag
