"""How the words and paths that users give are read, and how any value of theirs is shown in an error."""

import os
import reprlib
from contextlib import suppress
from pathlib import Path

from cutlass_backend.errors import SpecError


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """`repr` refuses the longest."""
        return repr(x) if x.bit_length() <= 64 else f"a number of {x.bit_length()} bits"


_SHORT = _Short()
_SHORT.maxstring = _SHORT.maxother = 160
_SHORT.maxlevel = 2


def word(value: object) -> str:
    """Without case, stray spaces or torch's prefix."""
    return str.lower(value if isinstance(value, str) else quoted(value)).strip().removeprefix("torch.")


def as_path(value: str | os.PathLike[str]) -> Path:
    """Raises SpecError."""
    with suppress(TypeError, UnicodeError):
        if b"\0" not in os.fsencode(value):
            return Path(os.path.expanduser(os.fsdecode(value)))
    raise SpecError(f"{quoted(value)} is not a path")


def quoted(value: object) -> str:
    """On one line of modest length, whatever the value holds."""
    return " ".join(_SHORT.repr(value).splitlines())
