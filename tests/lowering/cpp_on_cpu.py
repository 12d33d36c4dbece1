"""Runs C++ wrappers on the CPU. Each kernel's library hands its arguments back to Python, where float64 takes over."""

import ctypes
import subprocess
from dataclasses import dataclass, field

import torch

from cutlass_backend import templates
from cutlass_backend.jit import locate
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import reference
from cutlass_backend.runtime.launcher import Status, args_format
from cutlass_backend.runtime.operands import size_of, span_of, torch_dtype
from cutlass_backend.spec import Problem
from cutlass_backend.spec.gemm import MAX_OPERANDS
from cutlass_backend.spec.tensors import output_of, tensors_of

WORKSPACE_BYTES = 4096
_NO_STREAM = "#define aoti_torch_get_current_cuda_stream(device, stream) 0\n"
_LIBRARY = """
#include "abi.h"
static int (*const call)(int, const void*) = (void*)CALL;
CutlassPluginStatus cutlass_plugin_load(int32_t device) { return call(INDEX, 0); }
CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) { return call(INDEX, args); }
uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) { return WORKSPACE_BYTES; }
const char* cutlass_plugin_last_error(void) { return "it was told to fail"; }
"""
_ARGS = args_format(MAX_OPERANDS, batched=True)


@dataclass
class Libraries:
    load_status: Status = Status.OK
    launch_status: Status = Status.OK
    kernels: list = field(default_factory=list)
    loaded: list = field(default_factory=list)
    launches: list = field(default_factory=list)  # of (kernel, M)

    def install(self, monkeypatch, folder):
        self._call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(self._called)
        render = templates.render
        monkeypatch.setattr(registry, "build", lambda kernel: self._build(kernel, folder))
        monkeypatch.setattr(templates, "render", lambda *args, **context: _NO_STREAM + render(*args, **context))
        return self

    def _build(self, kernel, folder):
        address = ctypes.cast(self._call, ctypes.c_void_p).value
        defines = f"-DCALL={address}", f"-DINDEX={len(self.kernels)}", f"-DWORKSPACE_BYTES={WORKSPACE_BYTES}"
        self.kernels.append(kernel)
        path = folder / f"{len(self.kernels)}.so"
        command = [*locate.c_compiler(), "-xc", "-", "-shared", "-fPIC", f"-I{templates.ROOT}", *defines, "-o", path]
        subprocess.run(command, input=_LIBRARY, text=True, check=True)
        return path

    def _called(self, index, address):
        kernel = self.kernels[index]
        if not address:
            self.loaded.append(kernel)
            return self.load_status
        m, n, k, _, workspace, workspace_bytes, _, _, *rest = _ARGS.unpack(ctypes.string_at(address, _ARGS.size))
        if not workspace or workspace_bytes < WORKSPACE_BYTES:
            return Status.NEEDS_WORKSPACE
        ctypes.memset(workspace, 0, WORKSPACE_BYTES)
        spec, (batches, *batch_strides) = kernel.spec, rest[-MAX_OPERANDS - 2 :]
        problem = Problem(m, n, k, batches or 1)
        roles = [output_of(spec, problem), *tensors_of(spec, problem, batch_strides[0] if spec.grouped else m)]
        out, *operands = (_tensor(x, batch_strides[i], *rest[3 * i : 3 * i + 3]) for i, x in enumerate(roles))
        reference.run(spec, *operands, out=out)
        self.launches.append((kernel, m))
        return self.launch_status


def _tensor(role, batch_stride, address, *strides):
    size, dtype = size_of(role), torch_dtype(role.element)
    strides = (batch_stride, *strides)[-len(size) :]
    memory = (ctypes.c_char * (span_of(size, strides) * dtype.itemsize)).from_address(address)
    x = torch.frombuffer(memory, dtype=dtype).as_strided(size, strides)
    return x[0] if role.name in ("offsets", "indices") else x
