"""A content-addressed store, safe to share between threads, processes and the users of one group."""

from cutlass_backend.cache.directory import check_writable, is_read_only, section
from cutlass_backend.cache.entries import digest, find, find_or_create, keys
from cutlass_backend.cache.files import read_file, read_files, update_file, write_file
from cutlass_backend.cache.locks import hold, lock_file, locked

__all__ = [
    "check_writable",
    "digest",
    "find",
    "find_or_create",
    "hold",
    "is_read_only",
    "keys",
    "lock_file",
    "locked",
    "read_file",
    "read_files",
    "section",
    "update_file",
    "write_file",
]
