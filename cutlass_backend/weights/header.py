"""The line of JSON that is saved beside a packed weight's parts, and the checks that saved parts must pass."""

import json
import weakref
from typing import Any

import torch

from cutlass_backend.errors import FormatError, SpecError
from cutlass_backend.weights.formats import FORMATS, NEWEST_VERSION, Format, Parts, describe_part, local


def read(text: str | bytes, saved: Parts) -> tuple[Parts, Format, torch.dtype]:
    """The parts of the weight that was saved so, its format and its dtype. Raises FormatError."""
    packing, expected, dtype = expect(text, saved)
    for name in sorted(expected.keys() | saved.keys()):
        found, wanted = describe_part(saved.get(name)), describe_part(expected.get(name))
        if found != wanted:
            raise FormatError(f"the saved weight's part {name!r} is {found}, but should be {wanted}")
    if len(devices := {str(part.device) for part in saved.values()}) > 1:
        raise FormatError(f"the saved weight's parts are on several devices: {', '.join(sorted(devices))}")
    for name in saved.keys() & {"positions", "metadata"}:
        _check_positions(name, local(saved[name]))
    return packing.from_saved({name: part.contiguous() for name, part in saved.items()}), packing, dtype


def expect(text: str | bytes, saved: Parts) -> tuple[Format, Parts, torch.dtype]:
    """The format, the parts that the header calls for as meta tensors, and the dtype. Raises FormatError."""
    try:
        return _parse(json.loads(text), saved)
    except FormatError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, SpecError) as error:
        raise FormatError(f"the saved weight's header is damaged ({type(error).__name__}: {error})") from None


def _parse(header: dict[str, Any], saved: Parts) -> tuple[Format, Parts, torch.dtype]:
    if type(version := header["version"]) is not int:
        raise ValueError(f"the version is {version!r}")
    if not 1 <= version <= NEWEST_VERSION:
        raise FormatError(
            f"the weight was saved in format version {version}, and this release reads versions "
            f"1 to {NEWEST_VERSION}; upgrade cutlass-backend"
        )
    n, k = header["shape"]
    if not all(type(extent) is int and 0 < extent < 2**31 for extent in (n, k)):
        raise ValueError(f"the shape is {[n, k]}")
    if header.get("sparsity", "2:4") != "2:4":
        raise ValueError(f"the sparsity is {header['sparsity']!r}")
    for each in FORMATS:
        if found := each.from_header(header, saved):
            return found
    raise ValueError(f"its fields are those of no format in version {version}")


def _check_positions(name: str, positions: torch.Tensor) -> None:
    """The two indices in each group of four must ascend: what tensor cores do with any others is undefined.

    This suits metadata too, which is the same bytes in another order.
    """
    if not positions.is_meta and any((x & 3 >= x >> 2).any() for x in (positions & 15, positions >> 4)):
        raise FormatError(
            f"the saved weight's part {name!r} is damaged: a group's two places do not ascend. "
            "A whole 2:4 weight in torch.save's old, non-zip format also reads this way, and is not supported"
        )


class HeaderStorage:
    """The memory behind the header tensors in one weight's state dicts.

    A loader that fills a state dict in place, like `torch.distributed.checkpoint.load`, compares only shapes and runs
    none of our code. Two formats can have the same shapes, so a weight checks this memory before it is used.
    """

    def __init__(self) -> None:
        self._keys: list[tuple[int, str]] = []  # one for each key, or safetensors would drop a shared weight's header

    def tensor(self, key: str, text: str) -> torch.Tensor:
        """The header for `key` of a state dict. Raises FormatError."""
        self.check()
        if (place := (id(self), key)) not in self._keys:
            self._keys.append(place)
            weakref.finalize(self, HEADERS.forget, place)
        if HEADERS.expected.get(place) != text.encode():  # a cast changes the text
            HEADERS.expected[place], HEADERS.buffers[place] = text.encode(), bytearray(text.encode())
        return torch.frombuffer(HEADERS.buffers[place], dtype=torch.uint8)

    def check(self) -> None:
        """Raises FormatError if a header was overwritten with that of another format."""
        for place in self._keys:
            if HEADERS.is_overwritten(place):
                raise FormatError(
                    f"{place[1]!r} is {HEADERS.expected[place].decode()}, but was overwritten in place with "
                    f"{HEADERS.buffers[place].decode(errors='replace')}; convert the model as the checkpoint's was, "
                    "or restore this one with load_state_dict"
                )

    # Dynamo runs this while it traces, as for `torch.compiler.assume_constant_result`, which would import Dynamo.
    check._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def reset(self) -> None:
        """For a weight whose parts were all just written in its own format."""
        for place in self._keys:
            HEADERS.buffers[place][:] = HEADERS.expected[place]


class _Headers:
    """Every header that a state dict may hold, in one place, so that one guard serves a whole compiled graph."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[int, str], bytearray] = {}
        self.expected: dict[tuple[int, str], bytes] = {}

    def is_overwritten(self, place: tuple[int, str]) -> bool:
        buffer, text = self.buffers.get(place), self.expected.get(place)
        if buffer and text and buffer != text:
            if not is_same_format(buffer, text):
                return True
            buffer[:] = text
        return False

    def forget(self, place: tuple[int, str]) -> None:
        del self.buffers[place], self.expected[place]

    def __len__(self) -> int:
        return 0 if self.buffers == self.expected else sum(map(self.is_overwritten, list(self.buffers)))

    # Dynamo does not trace into a getter that is written in C. It guards on the value, so a change recompiles.
    overwritten = property(len)


HEADERS = _Headers()


def is_same_format(first: bytes | bytearray, second: bytes | bytearray) -> bool:
    return _format(first) == _format(second)


def _format(header: bytes | bytearray) -> object:
    """Leaves out the dtype that the weight multiplies in, which no part depends on."""
    try:
        return json.loads(header) | {"dtype": None}
    except (TypeError, ValueError):
        return None
