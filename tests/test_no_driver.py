"""A machine without an NVIDIA driver gets the cause and the fix."""

import pytest
import torch

from cutlass_backend import build
from cutlass_backend.cli.main import main
from cutlass_backend.errors import LaunchError
from cutlass_backend.jit import locate
from cutlass_backend.runtime.launcher import Library
from tests.kernels import KERNELS


@pytest.mark.parametrize(("cuda", "fix"), [("13.0", "a driver for CUDA 13.0"), (None, "install a CUDA build")])
def test_a_command_that_needs_a_gpu_says_so_in_one_line(monkeypatch, capsys, cuda, fix):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(SystemExit) as stop:
        main(["bench"])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code and fix in line


def test_a_kernel_builds_and_its_library_names_what_it_lacks():
    if locate.cuda_major():
        pytest.skip("this machine has a driver")
    with pytest.raises(LaunchError, match=r"no NVIDIA driver: libcuda\.so\.1"):
        Library(build(KERNELS[0])).load(0)
