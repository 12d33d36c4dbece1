"""What all configs share: checked fields, and a name that can be read back."""

import re
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from cutlass_backend.errors import SpecError
from cutlass_backend.spec.tags import Arch, Family, quoted

MAX_FIELD = 1024  # each kind of config has lower limits of its own
_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Tiling:
    """How a kernel divides its work.

    `PARTS` spell its name. Each is a format of whole numbers or the name of a switch, and is left out while its
    fields have their defaults.
    """

    tile_m: int
    tile_n: int

    PARTS: ClassVar[tuple[str, ...]]
    FAMILY: ClassVar[Family] = Family.LEAN
    ARCH: ClassVar[Arch | None] = None  # unless it serves only one

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and 1 <= value <= MAX_FIELD):
                raise SpecError(f"{field.name} must be a positive integer, up to {MAX_FIELD}, not {quoted(value)}")
            if field.type is bool and type(value) is not bool:
                raise SpecError(f"{field.name} must be True or False, not {quoted(value)}")
        if flaw := self._flaw():
            raise SpecError(f"invalid config {self}: {flaw}")

    def _flaw(self) -> str | None:
        return None

    def __str__(self) -> str:
        values = vars(self)
        changed = {field.name for field in fields(self) if values[field.name] != field.default}
        shown = (part for part in self.PARTS if changed & set(_FIELD.findall(part) or [part]))
        return "_".join(_spelling(part).format(**values) for part in shown)

    @classmethod
    def fields_in(cls, name: str) -> dict[str, Any] | None:
        """Those that a name gives, or None if it is the name of another kind of config."""
        patterns = (
            _FIELD.sub(r"(?P<\1>[0-9]{1,4})", part) if "{" in part else f"(?P<{part}>{_spelling(part)})"
            for part in cls.PARTS
        )
        match = re.fullmatch(next(patterns) + "".join(f"(?:_{pattern})?" for pattern in patterns), name)
        return match and {key: int(x) if x.isdigit() else True for key, x in match.groupdict().items() if x}

    @property
    def output_tile(self) -> tuple[int, int]:
        """Along M and N. A config with no `swap` always has the weight on the MMA's M side."""
        return (self.tile_n, self.tile_m) if getattr(self, "swap", True) else (self.tile_m, self.tile_n)


def _spelling(part: str) -> str:
    return part if "{" in part else part.replace("_", "")
