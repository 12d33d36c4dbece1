"""Standalone programs on Hopper, beyond the shared matrix."""

import torch

import cutlass_backend
from cutlass_backend.spec import Problem
from tests.gpu.checks import ALONE, operands_of, randn
from tests.gpu.programs import assert_passes, rebuild
from tests.kernels import KERNELS
from tests.standalone.programs import raw, run
from tests.supported import RAGGED


def test_a_kernel_that_faults_is_a_cuda_error(tmp_path):
    program = cutlass_backend.repro(KERNELS[0], tmp_path, shape=RAGGED)
    rebuild(tmp_path, "Kernel::run(parts.own());", "__trap();")
    status, report = run(program)
    assert (status, report["result"]) == (3, "CUDA error")


def test_the_setting_works_under_cuda_graphs(tmp_path, monkeypatch, fresh_inductor):
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_DIR", str(tmp_path / "repros"))
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_TENSORS", "1")
    options = {**ALONE, "triton.cudagraphs": True}
    compiled, a, b = torch.compile(torch.mm, options=options), randn(64, 256), randn(256, 128)
    for _ in range(4):
        out = compiled(a, b)
    (folder,) = (tmp_path / "repros").iterdir()
    assert (folder / "tensors/out.bin").read_bytes() == raw(out)
    assert assert_passes(folder / "repro")["differences_from_capture"] == 0


def test_a_small_view_far_into_a_large_buffer(tmp_path):
    kernel = KERNELS[0]
    a, b = operands_of(kernel, Problem(3, 64, 64))
    far = a.new_empty(2**31 + 2**27).as_strided(a.shape, (2**30 + 8, 1), 2**26 + 8).copy_(a)
    assert assert_passes(cutlass_backend.repro(kernel, tmp_path, operands=[far, b]))["differences_from_capture"] == 0
    assert (tmp_path / "tensors/a.bin").stat().st_size == a.nbytes


def test_a_huge_operand(tmp_path):
    program = cutlass_backend.repro(KERNELS[0], tmp_path, shape=(16, 49152, 65536))
    assert assert_passes(program, "--rounds", "0")["checked_values"] == 16 * 49152
