"""Runs a lean kernel's real C launcher on CPU tensors. Where it would go on to the driver, float64 takes over."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit import locate
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import launcher, reference
from cutlass_backend.runtime.launcher import Library

_ACCEPTED = "no CUDA device -1"  # the index of a CPU tensor, which is checked after the operands


class _HostSide(Library):
    def load(self, device):
        """It has no device code."""


@cache
def _host_side(source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for image in ("kernel.cubin", "kernel.ptx"):
            (folder / image).touch()
        command = [*locate.c_compiler(), "-xc", "-", "-shared", "-fPIC", "-o", "host.so", *locate.include_flags()]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)
        return _HostSide(folder / "host.so")


def install(monkeypatch):
    launch = launcher.Launcher.__call__

    def check_and_compute(self, *operands, out):
        try:
            launch(self, *operands, out=out)
        except UnsupportedError as reason:
            if not str(reason).endswith(_ACCEPTED):
                raise
            reference.run(self.kernel.spec, *operands, out=out)

    monkeypatch.setattr(launcher, "_open", lambda kernel, *_: _host_side(registry.render(kernel).host))
    monkeypatch.setattr(launcher.Launcher, "__call__", check_and_compute)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
