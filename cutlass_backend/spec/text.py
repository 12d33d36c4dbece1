"""How a user's value is shown in an error."""

import reprlib

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120


def quoted(value: object) -> str:
    """On one line of modest length, whatever the value holds."""
    if isinstance(value, int) and value.bit_length() > 64:  # `repr` refuses the longest
        return f"a number of {value.bit_length()} bits"
    return " ".join(_SHORT.repr(value).splitlines())
