import re
import threading
from pathlib import Path

import pytest
import torch

from cutlass_backend import reproduce
from cutlass_backend.cli.main import main
from cutlass_backend.kernels import registry
from tests.kernels import KERNELS


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command on a machine without a GPU, and gives its status, stdout and stderr."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_render_accepts_the_usual_spellings(cli):
    status, out, _ = cli("render --op dense --shape 16x4096x4096 --dtype bf16 --arch sm90 --bias --family lean")
    assert status == 0
    assert "void cutlass_plugin_sm90_dense_bf16_rc_" in out
    assert "pointwise::add(acc, in0)" in out
    assert cli("render --shape 16X4096,4096 --dtype torch.bfloat16 --arch SM_90a --bias")[1] == out


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--op int4 --shape 1x512x4096 --arch sm80", "sm80_int4_g128bf16_point_bf16_rc_decode_"),
        ("--op int4 --shape 512x4096x4096 --arch sm100", "sm100_int4_g128bf16_point_bf16_rc_async_"),
        ("--op sparse --shape 512x512x512 --arch sm121", "sm120_sparse_bf16_rc_async_"),
        ("--op INT8 --shape 512x4096x4096 --dtype fp16", "sm90_int8_chfp16_fp16_rc_"),
        ("--shape 512x512x512 --arch sm80", "sm80_dense_bf16_rc_async_"),
        ("--shape 512x512x512 --arch sm80 --family stock", "sm80_dense_bf16_rc_stock_"),
        ("--op sparse --shape 512x512x512 --arch sm80", "sm80_sparse_bf16_rc_"),
        ("--op sparse --shape 512x512x512 --arch sm80 --family stock", "sm80_sparse_semi_bf16_rc_stock_"),
        ("--op int8 --shape 512x512x512 --family STOCK", "sm90_int8_chbf16_bf16_rc_stock_"),
        ("--op fp8 --activations fp8 --shape 512x512x512 --family stock", "sm90_dense_fp8_bf16_rc_stock_"),
        ("--op int8 --activations int8 --shape 1x512x512 --bias", "sm90_dense_int8_bf16_rc_"),
        ("--op sparse --activations fp8 --shape 64x512x512", "sm90_sparse_fp8_bf16_rc_"),
        ("--op sparse --shape 64x4096x4096 --bias", "sm90_sparse_bf16_rc_"),
        ("--op fp8 --shape 64x4096x4096 --bias", "sm90_fp8_chbf16_bf16_rc_"),
    ],
)
def test_render_takes_a_weight_type(cli, options, name):
    status, out, _ = cli(f"render {options}")
    assert status == 0
    assert re.search(rf"\scutlass_plugin_{name}\w*\(", out)


def test_build_prints_the_library_last(cli):
    status, out, _ = cli("build --shape 512x512x512 --dtype fp16")
    assert status == 0
    assert Path(out.splitlines()[-1]).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_repro_with_quantised_activations(cli, kind, tmp_path):
    assert cli(f"repro --op {kind} --activations {kind} --shape 16x512x512 --bias --out {tmp_path}")[0] == 0
    assert f"_dense_{kind}_" in (tmp_path / "manifest.json").read_text()


def test_repro_of_a_batched_kernel_takes_a_fourth_size(cli, monkeypatch):
    monkeypatch.setattr(reproduce, "repro", lambda _kernel, _out, shape, **_: repr(shape))
    assert "m=8, n=16, k=32, batches=5" in cli("repro --kernel any --shape 8x16x32x5 --out unused")[1]


def test_repro_leaves_a_program_and_prints_its_path(cli, tmp_path):
    assert cli(f"repro --op int8 --shape 16x512x512 --bias --out {tmp_path}")[:2] == (0, f"{tmp_path}/repro\n")
    assert cli(f"repro --kernel {KERNELS[0].name} --shape 8x8x8 --seed 3 --out {tmp_path} --force")[0] == 0
    assert KERNELS[0].name in (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build", "Missing option '--shape'"),
        ("build --shape 16x4096", "three positive sizes"),
        ("build --shape 0x8x8", "three positive sizes"),
        ("build --shape 9999999999x8x8", "extent above"),
        ("build --shape 8x8x8 --dtype fp32", "'fp32' is not one of bf16, fp16"),
        ("build --shape 8x8x8 --arch sm75", "'sm75' is not one of sm80, sm90"),
        ("build --shape 8x8x8 --op conv", "'conv' is not one of"),
        ("build --shape 8x8x8 --op int8 --activations int8 --arch sm80", "8-bit operands"),
        ("render --shape 8x8x8 --op sparse --activations int8", "are e4m3"),
        ("render --shape 8x8x8x2", "a fourth is only for repro"),
        ("bench bmm --shape 8x8x8x8", "three positive sizes"),
        ("build --shape 8x8x8 --arch sm120 --family stock", "no stock dense kernels for sm120"),
        ("build --shape 64x64x64 --arch sm80 --op int4 --family stock", "no kernel for int4"),
        ("render --shape 8x8x8 --activations fp8", "needs --op fp8"),
        ("repro --shape 8x8x8", "Missing option '--out'"),
        ("repro --out unused", "Missing option '--shape'"),
        ("repro --out unused --kernel mm", "neither spells out a kernel"),
        ("repro --out unused --kernel mm --bias", "--kernel already says what --bias would"),
        ("repro --out tests --shape 8x8x8", "tests is not empty"),
        ("bench --rounds 3", "--rounds"),
        ("bench", "torch"),
        ("dance", "No such command"),
    ],
)
def test_wrong_usage_exits_2_with_one_line(cli, line, cause):
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_demo_without_a_gpu_builds_and_says_that_nothing_ran(cli, monkeypatch, empty_cache):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "1")
    status, out, err = cli("demo")
    assert status == 0
    assert "Nothing was run" in out
    assert "building 1 of" in err
    assert out.count("cutlass_plugin_sm90_") == 4
    assert list(empty_cache.rglob("kernel.so"))


def test_doctor_passes_without_a_gpu_and_fails_without_a_compiler(cli, monkeypatch):
    status, out, _ = cli("doctor")
    assert status == 0
    assert "kernel.so" in out
    monkeypatch.setenv("CUTLASS_BACKEND_CC", "no-such-cc")
    status, out, _ = cli("doctor")
    assert status == 1
    assert "Install gcc, or set CUTLASS_BACKEND_CC" in out


def test_an_interrupt_drops_the_builds_that_are_waiting(cli, monkeypatch):
    may_finish, queued = threading.Event(), {}

    def interrupted(_gpu):
        queued.update(registry.start_builds(KERNELS[:3]))
        raise KeyboardInterrupt

    monkeypatch.setenv("CUTLASS_BACKEND_BUILD_JOBS", "1")
    monkeypatch.setattr(registry, "build", lambda _: may_finish.wait(60))
    monkeypatch.setattr("cutlass_backend.cli.bench._build_block", interrupted)
    status, _, err = cli("demo")
    may_finish.set()
    assert status == 130
    assert "interrupted" in err
    assert queued[KERNELS[2]].cancelled()
