"""Cache keys, which cover a source's headers and its compiler."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from functools import cache as memoize
from pathlib import Path

from cutlass_backend import __version__
from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import cache, locate

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(?:CUDA_STD_HEADER\((\w+)\)|[<"]([^>"\n]+)[>"])')
_HALF = 16


def fingerprint(source: str, search_path: Sequence[Path]) -> str:
    """A digest of every header that `source` may include."""
    return _fingerprint(_includes(source.encode()), tuple(map(str, search_path)))


@memoize
def _fingerprint(roots: tuple[str, ...], search_path: tuple[str, ...]) -> str:
    return hashlib.sha256(b"".join(_follow(roots, search_path).values())).hexdigest()


def headers(source: str, search_path: Sequence[Path]) -> list[str]:
    """The path of every header that `source` may include."""
    return list(_follow(_includes(source.encode()), tuple(map(str, search_path))))


@memoize
def _follow(roots: tuple[str, ...], search_path: tuple[str, ...]) -> dict[str, bytes]:
    """The digest of each header, by its path. Conditionals are ignored, so it may list too many."""
    digests: dict[str, bytes] = {}
    pending = [_resolve(name, search_path) for name in roots]
    while pending:
        path = pending.pop()
        if path and path not in digests:
            digests[path], names = _scan(path)
            # Headers that are not found belong to the compiler, whose version is in the key.
            pending += [_resolve(name, search_path) or _resolve(name, (os.path.dirname(path),)) for name in names]
    return digests


def _includes(text: bytes) -> tuple[str, ...]:
    return tuple(os.fsdecode(b"cuda/std/" + std if std else name) for std, name in _INCLUDE.findall(text))


@memoize
def _scan(path: str) -> tuple[bytes, tuple[str, ...]]:
    text = Path(path).read_bytes()
    return hashlib.sha256(text).digest(), _includes(text)


@memoize
def _resolve(name: str, search_path: tuple[str, ...]) -> str | None:
    paths = (os.path.normpath(os.path.join(directory, name)) for directory in search_path)
    return next(filter(os.path.isfile, paths), None)


def of(*inputs: object) -> str:
    """A key for these inputs, this release and this kind of host."""
    return cache.digest(*inputs, __version__, locate.host())


def with_compiler(section: str, key: str, compiler: Callable[[], object]) -> str:
    """Adds the compiler's version to a key, as its second half.

    Without a compiler, as in a deployment image, this is the key of an entry that any version built.
    """
    try:
        return key[:_HALF] + cache.digest(compiler())[:_HALF]
    except ToolchainError:
        if built := cache.keys(section, key[:_HALF]):
            return built[0]
        raise
