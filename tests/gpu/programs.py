"""Standalone programs on a real GPU."""

import subprocess

import pytest
import torch

import cutlass_backend
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Arch, Family, Problem
from tests.gpu.checks import ours_alone, randn
from tests.gpu.layers import CASES, K, M, layer_for
from tests.gpu.suite import LISTED, ROUND, Matrix, each, use_only
from tests.standalone.programs import manifest_of, raw, run
from tests.supported import OP_KERNELS, SUPPORTED, fitted, written_values

LEAN_OP_KERNELS = [kernel for kernel in OP_KERNELS if kernel.family is Family.LEAN]


def assert_passes(program, *options):
    status, report = run(program, *options)
    assert (status, report["result"]) == (0, "passed"), report
    return report


def rebuild(folder, old, new, *options):
    source = (folder / "kernel.cu").read_text()
    assert old in source
    (folder / "kernel.cu").write_text(source.replace(old, new))
    subprocess.run(["make", *options], cwd=folder, check=True, capture_output=True)


def check_program(kernel, folder):
    problem = fitted(kernel.spec, ROUND if kernel.family is Family.STOCK else Problem(301, 520, 4101))
    report = assert_passes(cutlass_backend.repro(kernel, folder, shape=problem), "--rounds", "3")
    assert (report["kernel"], report["checked_values"]) == (kernel.name, written_values(kernel.spec, problem))
    assert report["us"] > 0


def check_that_an_edit_is_caught(kernel, folder):
    program = cutlass_backend.repro(kernel, folder, shape=Problem(77, 224, 1024))
    rebuild(folder, "(acc, in0)", "(acc * 1.02f, in0)")
    status, report = run(program, "--rounds", "0")
    assert status == 1
    assert report["wrong_values"] > report["checked_values"] / 4


class Programs(Matrix):
    @each("kernel", SUPPORTED + LISTED)
    def test_the_program_passes_on_seeded_operands(self, tmp_path, kernel):
        check_program(kernel, tmp_path)

    @each("kernel", LEAN_OP_KERNELS)
    def test_a_wrong_kernel_fails(self, tmp_path, kernel):
        check_that_an_edit_is_caught(kernel, tmp_path)

    @pytest.mark.nvcc
    @each("kernel", [next(kernel for kernel in LEAN_OP_KERNELS if kernel.arch is arch) for arch in Arch])
    def test_a_lean_kernel_from_nvcc_passes(self, tmp_path, kernel):
        program = cutlass_backend.repro(kernel, tmp_path, shape=Problem(77, 200, 1001))
        rebuild(tmp_path, "Device side", "Rebuilt side", "COMPILER=nvcc")
        assert_passes(program, "--rounds", "0")

    @each("case", [case for case in CASES if case.dtype is torch.bfloat16])
    @torch.no_grad()
    def test_a_compiled_graphs_output_is_reproduced_bit_for_bit(self, case, tmp_path, monkeypatch, fresh_inductor):
        monkeypatch.setenv("CUTLASS_BACKEND_REPRO_DIR", str(tmp_path / "repros"))
        monkeypatch.setenv("CUTLASS_BACKEND_REPRO_TENSORS", "1")
        use_only(case.family, monkeypatch)
        compiled, x = ours_alone(layer_for(case.op)), randn(M, K).relu()
        compiled(x)
        out, (name,) = our_launches(lambda: compiled(x))

        (folder,) = (tmp_path / "repros").iterdir()
        report = assert_passes(folder / "repro", "--save", tmp_path / "saved")
        assert (report["kernel"], report["differences_from_capture"]) == (name, 0)
        assert (tmp_path / "saved/out.bin").read_bytes() == raw(out)
        assert report["tuner_us"] > 0
        assert manifest_of(folder)["gpu"] == report["gpu"] == torch.cuda.get_device_name()
        assert manifest_of(folder)["driver"]
        # Other tests time the same kernel at other sizes, and the name finds the latest of those records.
        assert assert_passes(cutlass_backend.repro(name, tmp_path / "named"))["kernel"] == name
