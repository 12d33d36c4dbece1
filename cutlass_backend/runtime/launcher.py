"""Launches one kernel on tensors, through the C interface in templates/abi.h. This is the hot path."""

import ctypes
import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from pathlib import Path

import torch

from cutlass_backend import settings
from cutlass_backend.errors import LaunchError, UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Problem
from cutlass_backend.spec.gemm import MAX_OPERANDS
from cutlass_backend.spec.tensors import tensors_of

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


class Launcher:
    """One kernel as a function. Callers check dtypes, devices and shapes; the library checks pointers and strides."""

    def __init__(self, kernel: Kernel, device: int, *, pdl: bool | None = None) -> None:
        self.kernel = kernel
        self._library = _open(kernel, settings.cache_dir())
        try:
            self._library.load(device)  # now, so that no launch under graph capture has to
        except LaunchError:
            torch.cuda.empty_cache()  # which may hold the little memory that the driver needs
            self._library.load(device)
        self._launch, self._needs_workspace = self._library.launch, False
        self._device, self._current_stream = device, torch._C._cuda_getCurrentRawStream
        self._flags = FLAG_PDL if (settings.pdl() if pdl is None else pdl) else 0
        roles = tensors_of(kernel.spec, Problem(1, sum(kernel.spec.parts), 1))
        self._varies = [role.varies for role in roles[2:]]
        self._is_batched, self._is_grouped = kernel.spec.batched, kernel.spec.has_offsets
        self._offsets_place = kernel.spec.weight_operands + kernel.spec.block_scaled - 1  # among those after B
        self._has_rows = [role.has_any_rows for role in roles[2:]] if kernel.spec.has_partial_inputs else []
        self._pack = args_format(len(roles), batched=self._is_batched or self._is_grouped or bool(self._has_rows)).pack

    def __call__(self, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor, out: torch.Tensor) -> None:
        """Raises UnsupportedError, having run nothing, if an operand is misaligned or laid out otherwise."""
        if self._is_grouped:
            return self._launch_grouped(a, b, inputs, out)
        if self._is_batched:
            batches, m, n = out.shape
            k = a.shape[2]
            matrices = [field for x in (out, a, b) for field in (x.data_ptr(), *x.stride()[1:])]
        else:
            m, k = a.shape
            n = out.shape[1]
            matrices = [out.data_ptr(), *out.stride(), a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride()]
        if inputs:
            matrices += self.describe_inputs(inputs)
        if self._is_batched:
            matrices += batches, *map(batch_stride, (out, a, b, *inputs))
        elif self._has_rows:
            matrices += 0, 0, m, k, *(len(x) if has else 0 for x, has in zip(inputs, self._has_rows, strict=True))
        return self.launch(m, n, k, matrices, out)

    def _launch_grouped(
        self, a: torch.Tensor, b: torch.Tensor, inputs: Sequence[torch.Tensor], out: torch.Tensor
    ) -> None:
        *_, m, n = out.shape
        rows, k = a.shape
        matrices = [field for x in (out, a, b) for field in (x.data_ptr(), *x.stride()[-2:])]
        matrices += *self.describe_inputs(inputs), inputs[self._offsets_place].numel()
        matrices += batch_stride(out) if out.dim() == 3 else rows, *map(batch_stride, (a, b, *inputs))
        self.launch(m, n, k, matrices, out)

    def describe_inputs(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        """The address and two strides of each operand after B."""
        fields: list[int] = []
        for x, (down, across) in zip(inputs, self._varies, strict=True):
            strides = x.stride()
            fields += x.data_ptr(), strides[-2] if down else 0, strides[-1] if across else 0
        return fields

    def launch(self, m: int, n: int, k: int, matrices: Sequence[int], out: torch.Tensor) -> None:
        """`matrices` has the address and two strides of the output and of each operand, then any batch strides."""
        stream = self._current_stream(self._device)
        args = self._pack(m, n, k, stream, 0, 0, self._device, self._flags, *matrices)
        status = Status.NEEDS_WORKSPACE if self._needs_workspace else self._launch(args)
        if status and status == Status.NEEDS_WORKSPACE:
            self._needs_workspace = True
            # Each launch has its own, which the allocator reuses only in this stream's order.
            size = self._library.workspace_size(args)
            workspace = torch.empty(size, dtype=torch.uint8, device=out.device)
            head = m, n, k, stream, workspace.data_ptr(), size
            status = self._launch(self._pack(*head, self._device, self._flags, *matrices))
        if status:
            error = UnsupportedError if status == Status.UNSUPPORTED else LaunchError
            raise error(f"{self.kernel.name}: {self._library.last_error()}")


def batch_stride(x: torch.Tensor) -> int:
    return x.stride(0) if x.dim() == 3 and x.shape[0] > 1 else 0


@lru_cache(maxsize=4096)
def _open(kernel: Kernel, _cache_dir: Path) -> Library:
    return Library(registry.build(kernel))
