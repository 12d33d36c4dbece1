"""Exports and imports the cache as a zip file, whose index.json has the version and each file's checksum.

Nothing is extracted by the name or the mode that an archive gives: names must be ones that the cache itself makes.
"""

import json
import os
import re
import stat
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from cutlass_backend.errors import CacheError
from cutlass_backend.jit import cache, inventory
from cutlass_backend.jit.cache import checksum
from cutlass_backend.jit.inventory import KEY, PRODUCTS, RECORD_FIELDS, RECORD_NAME, VALIDATIONS, Item

FORMAT, FORMAT_VERSION = "cutlass-backend cache", 1
MAX_FILE_BYTES, MAX_TOTAL_BYTES = 2**28, 2**36
_INDEX = "index.json"
_ENTRY_FILE = re.compile(rf"(?:{'|'.join(PRODUCTS)})/{KEY}/(?!manifest\.json$)[a-z0-9][a-z0-9_.-]{{0,63}}")
_RECORD = re.compile(rf"(?:{'|'.join(RECORD_FIELDS)})/{RECORD_NAME}")
_DAMAGE = BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError


def export(path: Path) -> Counter[str]:
    """Writes the archive atomically, and returns its count of items per section. Raises CacheError."""
    counts, index = Counter[str](), {}
    found, draft = inventory.items(*PRODUCTS, *RECORD_FIELDS), cache.draft_of(path)
    try:
        with ZipFile(draft, "x") as archive:
            for item in sorted(found, key=lambda item: item.path):
                for name, content, executable in (members := _members(item)):
                    _add(archive, name, content)
                    index[name] = {"sha256": checksum(content), "executable": executable}
                counts[item.section] += bool(members)
            header = {"format": FORMAT, "version": FORMAT_VERSION}
            _add(archive, _INDEX, json.dumps({**header, "files": index}, indent=2).encode())
        draft.replace(path)
    except OSError as error:
        raise CacheError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        cache.remove(draft)
    return +counts


def _members(item: Item) -> list[tuple[str, bytes, bool]]:
    """Each file's name, content and executable bit. Empty for an entry that is damaged or was just pruned."""
    name = f"{item.section}/{item.path.name}"
    if item.record:
        return [(name, _text(item.record).encode(), False)]
    members = []
    for file, listed in cache.checksums(item.path).items():
        path = item.path / file
        try:
            if not _ENTRY_FILE.fullmatch(f"{name}/{file}") or checksum(content := path.read_bytes()) != listed:
                return []
            members.append((f"{name}/{file}", content, bool(path.stat().st_mode & stat.S_IXUSR)))
        except OSError:
            return []
    return members


def _add(archive: ZipFile, name: str, content: bytes) -> None:
    """Adds a file without a date, so that the same cache gives the same archive."""
    member = ZipInfo(name)
    member.external_attr = (stat.S_IFREG | 0o644) << 16
    archive.writestr(member, content, ZIP_DEFLATED)


def merge(path: Path) -> Counter[str]:
    """Checks the whole archive, then adds what the cache lacks, and counts that per section. Raises CacheError."""
    changed = Counter[str]()
    with _reading(path), ZipFile(path) as archive:
        reader = _Reader(archive)
        reader.check()
        for parent, names in groupby(sorted(reader.index), os.path.dirname):
            section, _, key = parent.partition("/")
            if not key:
                changed[section] += sum(_merge_record(name, reader.record(name)) for name in names)
            else:
                changed[section] += cache.add(section, key, partial(reader.extract, list(names)))
    return +changed


class _Reader:
    """Raises ValueError, with the cause, for an archive that `export` cannot have written."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        if _INDEX not in archive.namelist():
            raise ValueError(f"it has no {_INDEX}")
        for member in archive.infolist():
            _check_member(member)
        index = None
        with suppress(json.JSONDecodeError):
            index = json.loads(self._content(_INDEX))
        if not isinstance(index, dict) or index.get("format") != FORMAT or not isinstance(index.get("files"), dict):
            raise ValueError(f"its {_INDEX} is not ours")
        if (version := index.get("version")) != FORMAT_VERSION:
            raise ValueError(f"its version is {version!a:.20}, and this release reads {FORMAT_VERSION}")
        self.index: dict[str, Any] = index["files"]

    def check(self) -> None:
        if sorted(self._archive.namelist()) != sorted([_INDEX, *self.index]):
            raise ValueError("its files are not those of its index")
        size = sum(member.file_size for member in self._archive.infolist())
        if size > MAX_TOTAL_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_TOTAL_BYTES >> 30} GiB")
        for name in self.index:
            section, parent = name.partition("/")[0], os.path.dirname(name)
            if section in RECORD_FIELDS:
                self.record(name)
            elif f"{parent}/{PRODUCTS[section]}" not in self.index:
                raise ValueError(f"{parent} has no {PRODUCTS[section]}")
            else:
                self._verified(name)

    def record(self, name: str) -> dict[str, Any]:
        if record := inventory.parse_record(os.path.dirname(name), self._verified(name)):
            return record
        raise ValueError(f"{name} is no record")

    def extract(self, names: list[str], draft: Path) -> None:
        for name in names:
            (path := draft / os.path.basename(name)).write_bytes(self._verified(name))
            path.chmod(0o700 if self.index[name].get("executable") else 0o600)

    def _verified(self, name: str) -> bytes:
        content, listed = self._content(name), self.index[name]
        if not isinstance(listed, dict) or listed.get("sha256") != checksum(content):
            raise ValueError(f"{name} does not match its checksum")
        return content

    def _content(self, name: str) -> bytes:
        with self._archive.open(name) as file:
            return file.read(self._archive.getinfo(name).file_size)  # without a size, it inflates all that there is


def _check_member(member: ZipInfo) -> None:
    name = member.orig_filename
    if not (name == _INDEX or _ENTRY_FILE.fullmatch(name) or _RECORD.fullmatch(name)):
        raise ValueError(f"{name!a:.100} is no name in a cache")
    if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
        raise ValueError(f"{name} is not a regular file")
    if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed in another way")
    if member.file_size > MAX_FILE_BYTES:
        raise ValueError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB")


def _merge_record(name: str, theirs: dict[str, Any]) -> bool:
    """Merges one record from an archive. Returns True if the cache changed."""
    section, file = name.split("/")
    changed = False

    def change(text: bytes | None) -> str:
        nonlocal changed
        ours = inventory.parse_record(section, text)
        merged = theirs if not ours else _merged_validation(ours, theirs) if section == VALIDATIONS else ours
        changed = merged != ours
        return _text(merged) if changed or not text else text.decode()

    cache.update_file(section, file, change)
    return changed


def _merged_validation(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Merges two validation results. A failure on either side wins."""
    if ours["failure"] or theirs["failure"]:
        return ours if ours["failure"] else theirs
    with suppress(TypeError):
        return {**ours, "passed": list(dict.fromkeys(ours["passed"] + theirs["passed"]))}
    return ours


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[:200] or "it ends early"
        raise CacheError(f"{path} is damaged, or not from `cache export`: {cause}.") from error


def _text(record: dict[str, Any]) -> str:
    return json.dumps(record, indent=2)
