"""Names for dtypes, layouts and architectures, and how the values that users give are read and quoted."""

import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import NoReturn

from cutlass_backend.errors import SpecError


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python's `repr` refuses integers of thousands of digits."""
        return repr(x) if x.bit_length() <= 64 else f"a number of {x.bit_length()} bits"


_SHORT = _Short()
_SHORT.maxstring = _SHORT.maxother = 160
_SHORT.maxlevel = 2


def word(value: object) -> str:
    """A name as a user typed it, without case, stray spaces or torch's prefix."""
    return str.lower(value if isinstance(value, str) else quoted(value)).strip().removeprefix("torch.")


def as_path(value: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` expanded. Raises SpecError."""
    with suppress(TypeError, UnicodeError):
        if b"\0" not in os.fsencode(value):
            return Path(os.path.expanduser(os.fsdecode(value)))
    raise SpecError(f"{quoted(value)} is not a path")


def quoted(value: object) -> str:
    """Any value for an error message, on one line of modest length."""
    return " ".join(_SHORT.repr(value).splitlines())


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


class Tag(str, Enum):
    """An enum that reads and prints as its value, and says what it would have accepted."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def _missing_(cls, value: object) -> "Tag":
        text = word(value)
        text = _SYNONYMS.get(text, text)
        return next((tag for tag in cls if tag.value == text), None) or cls._refuse(value)

    @classmethod
    def _refuse(cls, value: object) -> NoReturn:
        kind = re.sub("(?<=[a-z])(?=[A-Z])", " ", cls.__name__).lower()
        shown = quoted(value.value if isinstance(value, Tag) else value)
        raise SpecError(f"unknown {kind} {shown}; expected one of {', '.join(cls)}")


class DType(Tag):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"

    @property
    def bytes(self) -> int:
        return 4 if self is DType.FP32 else 2


class WeightType(Tag):
    INT4 = "int4"
    INT8 = "int8"
    FP8 = "fp8"  # e4m3


class SpecialType(Tag):
    """Types that only one kind of operand has."""

    BOOL = "bool"  # an epilogue's input
    INT32 = "int32"  # the sums of int8 products
    E5M2 = "e5m2"  # a or b
    TF32 = "tf32"  # both, stored as fp32

    @property
    def bytes(self) -> int:
        return 4 if self in (SpecialType.INT32, SpecialType.TF32) else 1


def dtype_or(special: SpecialType, value: DType | SpecialType | str) -> DType | SpecialType:
    return special if word(value) == special else DType(value)


class Zeros(Tag):
    """What shifts the range of a quantised weight."""

    NONE = "none"
    POINT = "point"  # a whole number within the range of the codes, or one above it, subtracted from each
    OFFSET = "offset"  # any number, added after scaling


class Layout(Tag):
    ROW = "row"
    COLUMN = "column"


class Arch(Tag):
    """Machine code also runs on later minor versions: sm80's on sm86, sm100's on sm103, and sm120's on sm121."""

    SM80 = "sm80"
    SM90 = "sm90"
    SM100 = "sm100"
    SM120 = "sm120"


class Family(Tag):
    LEAN = "lean"  # our mainloops, built by NVRTC
    STOCK = "stock"  # CUTLASS's own GEMMs, built by nvcc


class Broadcast(Tag):
    """The shape that an epilogue input has before it is broadcast to [M, N]."""

    SCALAR = "scalar"
    ROW = "row"  # [1, N], as a linear layer's bias
    COLUMN = "column"  # [M, 1]
    FULL = "full"
    # These two are [R, N], for any R. In a batch of sequences, they are [B, 1, N] and [T, N].
    RUNS = "runs"  # each row serves a run of ceil(M / R) rows
    PERIODIC = "periodic"  # the whole matrix repeats along M

    @property
    def is_partial(self) -> bool:
        """Whether it broadcasts over only a part of M."""
        return self in (Broadcast.RUNS, Broadcast.PERIODIC)

    @property
    def varies(self) -> tuple[bool, bool]:
        """Whether its values differ along M, and along N."""
        return self not in (Broadcast.SCALAR, Broadcast.ROW), self not in (Broadcast.SCALAR, Broadcast.COLUMN)


_SYNONYMS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "e4m3": "fp8",
    "float8_e4m3fn": "fp8",
    **{f"{prefix}80": "sm80" for prefix in ("", "sm_")},
    **{f"{prefix}90{suffix}": "sm90" for prefix in ("", "sm", "sm_") for suffix in ("", "a")},
    **{f"{prefix}{number}": "sm100" for prefix in ("", "sm", "sm_") for number in (100, 103)},
    **{f"{prefix}{number}": "sm120" for prefix in ("", "sm", "sm_") for number in (120, 121)},
}
