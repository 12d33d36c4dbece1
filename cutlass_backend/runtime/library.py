"""A kernel's shared library, through the C interface in templates/abi.h."""

import ctypes
import struct
from enum import IntEnum
from pathlib import Path

from cutlass_backend.errors import LaunchError
from cutlass_backend.spec.gemm import MAX_OPERANDS

FLAG_PDL = 1


class Status(IntEnum):
    OK = 0
    UNSUPPORTED = 1
    NEEDS_WORKSPACE = 2
    DRIVER_ERROR = 3


def args_format(operands: int, *, batched: bool = False) -> struct.Struct:
    """CutlassPluginArgs, with the unused operands zeroed. One packed struct is the cheapest ctypes call."""
    matrix, unused = "Qqq", MAX_OPERANDS - operands
    batches = f"qq{operands}q{8 * unused}x" if batched else f"{8 * (2 + MAX_OPERANDS)}x"
    return struct.Struct(f"=qqqQQQiI{matrix * (1 + operands)}{24 * unused}x{batches}")


class Library:
    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise LaunchError(f"cannot load {error}") from error
        self._library.cutlass_plugin_last_error.restype = ctypes.c_char_p
        self.launch = self._library.cutlass_plugin_launch
        self.workspace_size = self._library.cutlass_plugin_workspace_size
        self.workspace_size.restype = ctypes.c_uint64

    def load(self, device: int) -> None:
        if self._library.cutlass_plugin_load(device):
            raise LaunchError(self.last_error())

    def last_error(self) -> str:
        return str(self._library.cutlass_plugin_last_error().decode(errors="replace"))
