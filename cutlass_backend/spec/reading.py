"""Stored descriptions may be damaged, or edited by hand."""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass_backend.errors import SpecError
from cutlass_backend.spec.text import quoted


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns the errors that data of the wrong form causes into a SpecError."""
    try:
        yield
    except SpecError:
        raise
    except KeyError as error:
        raise SpecError(f"this {what} lacks {error}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise SpecError(f"this {what} is malformed: {quoted(str(error))}") from None
