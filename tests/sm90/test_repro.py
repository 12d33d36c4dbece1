"""Standalone programs on a real GPU."""

import subprocess

import pytest
import torch
from torch import nn

import cutlass_backend
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.spec import Problem
from cutlass_backend.spec.ops import OPS
from tests.kernels import KERNELS, MIXED_KERNELS, SPARSE_KERNELS
from tests.sm90.checks import ALONE, operands_of, ours_alone, randn
from tests.standalone.programs import manifest_of, raw, run
from tests.supported import OP_KERNELS, RAGGED, SUPPORTED


def each(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.name)


def assert_passes(program, *options):
    status, report = run(program, *options)
    assert (status, report["result"]) == (0, "passed"), report
    return report


def rebuild(folder, old, new, *options):
    source = (folder / "kernel.cu").read_text()
    assert old in source
    (folder / "kernel.cu").write_text(source.replace(old, new))
    subprocess.run(["make", *options], cwd=folder, check=True, capture_output=True)


@each(SUPPORTED + KERNELS + MIXED_KERNELS + SPARSE_KERNELS)
def test_the_program_passes_on_seeded_operands(tmp_path, kernel):
    report = assert_passes(cutlass_backend.repro(kernel, tmp_path, shape=(301, 520, 4101)), "--rounds", "3")
    assert (report["kernel"], report["checked_values"]) == (kernel.name, 301 * 520)
    assert report["us"] > 0


@each(OP_KERNELS)
def test_a_wrong_kernel_fails(tmp_path, kernel):
    program = cutlass_backend.repro(kernel, tmp_path, shape=RAGGED)
    rebuild(tmp_path, "(acc, in0)", "(acc * 1.02f, in0)")
    status, report = run(program, "--rounds", "0")
    assert status == 1
    assert report["wrong_values"] > report["checked_values"] / 4


def test_a_kernel_that_faults_is_a_cuda_error(tmp_path):
    program = cutlass_backend.repro(KERNELS[0], tmp_path, shape=RAGGED)
    rebuild(tmp_path, "Kernel::run(params);", "__trap();")
    status, report = run(program)
    assert (status, report["result"]) == (3, "CUDA error")


@each(OP_KERNELS[:2])
def test_a_kernel_from_nvcc_passes(tmp_path, kernel):
    program = cutlass_backend.repro(kernel, tmp_path, shape=RAGGED)
    rebuild(tmp_path, "Device side", "Rebuilt side", "COMPILER=nvcc")
    assert_passes(program, "--rounds", "0")


@pytest.mark.parametrize("op", OPS)
def test_a_compiled_graphs_output_is_reproduced_bit_for_bit(op, tmp_path, monkeypatch, fresh_inductor):
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_DIR", str(tmp_path / "repros"))
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_TENSORS", "1")
    layer, x = nn.Linear(1024, 384, dtype=torch.bfloat16, device="cuda"), randn(40, 1024).relu()
    if op == "sparse":
        cutlass_backend.sparsify_(layer, prune=True)
    elif op != "dense":
        cutlass_backend.quantize_(layer, op)
    with torch.no_grad():
        compiled = ours_alone(layer)
        compiled(x)
        out, (name,) = our_launches(lambda: compiled(x))

    (folder,) = (tmp_path / "repros").iterdir()
    report = assert_passes(folder / "repro", "--save", tmp_path / "saved")
    assert (report["kernel"], report["differences_from_capture"]) == (name, 0)
    assert (tmp_path / "saved/out.bin").read_bytes() == raw(out)
    assert report["tuner_us"] > 0
    assert manifest_of(folder)["gpu"] == report["gpu"] == torch.cuda.get_device_name()
    assert manifest_of(folder)["driver"]
    assert assert_passes(cutlass_backend.repro(name, tmp_path / "named"))["problem"] == "40x384x1024"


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
