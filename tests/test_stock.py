"""When stock kernels are autotuned, how nvcc is found and rationed, and what CUTLASS 2.x is offered. nvcc is faked."""

import shutil
import sys
from dataclasses import replace
from itertools import product

import pytest

import cutlass_backend
from cutlass_backend import GemmSpec, Kernel, WeightFormat
from cutlass_backend.errors import CutlassBackendWarning, SettingError, SpecError, ToolchainError, UnsupportedError
from cutlass_backend.jit import build, command, locate
from cutlass_backend.kernels import StockSm80Config, registry
from cutlass_backend.kernels.kernel import kernel_named
from cutlass_backend.spec import Arch, Family, Gpu, Problem
from tests.stock_sm80_kernels import SEMI, STOCK_SM80_KERNELS

DENSE, INT8 = GemmSpec("bf16"), GemmSpec("bf16", weights=WeightFormat("int8", scale_dtype="bf16"))
TORCHS_SPARSE = GemmSpec("bf16", **SEMI)
SHAPE = 512, 1024, 1024
FAKE_NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release X, V{version}" && exit
echo + >> "$0.calls"; sleep 0.2; echo - >> "$0.calls"
echo library > kernel.so
"""


def install_nvcc(home, version="13.0.1"):
    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text(FAKE_NVCC.format(version=version))
    (home / "bin/nvcc").chmod(0o755)
    return home / "bin/nvcc"


@pytest.fixture(autouse=True)
def fake_nvcc(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", str(path := install_nvcc(tmp_path / "cuda")))
    return path


def stock_choices(spec, arch, shape=SHAPE):
    return [x for x in cutlass_backend.candidates(spec, *shape, arch=arch) if x.family is Family.STOCK]


def test_on_sm90_they_are_choices_when_asked_and_once_cached(monkeypatch, tmp_path):
    assert not stock_choices(DENSE, "sm90")
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    asked = stock_choices(DENSE, "sm90")
    assert len(asked) == 4
    assert cutlass_backend.candidates(DENSE, *SHAPE)[0].family is Family.LEAN
    library = cutlass_backend.build(asked[1])

    monkeypatch.delenv("CUTLASS_BACKEND_STOCK")
    assert stock_choices(DENSE, "sm90") == stock_choices(DENSE, "sm90", (2048, 512, 4096)) == [asked[1]]
    assert not stock_choices(GemmSpec("fp16"), "sm90")
    assert not stock_choices(DENSE, "sm90", (512, 1023, 1024))
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", "no-such-nvcc")  # as in a runtime image
    assert stock_choices(DENSE, "sm90") == [asked[1]]
    assert cutlass_backend.build(asked[1]) == library
    with monkeypatch.context() as patch:
        patch.setenv("CUTLASS_BACKEND_STOCK", "0")
        assert not stock_choices(DENSE, "sm90")
    library.write_text("damaged")  # which must not start a build of minutes
    assert not stock_choices(DENSE, "sm90")


@pytest.fixture
def asked_for(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")


def test_on_sm80_they_are_choices_on_request(monkeypatch):
    assert stock_choices(DENSE, "sm80") == stock_choices(INT8, "sm80") == []
    with pytest.raises(UnsupportedError, match="CUTLASS_BACKEND_STOCK=1"):
        stock_choices(TORCHS_SPARSE, "sm80")
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    assert [len(stock_choices(spec, "sm80")) for spec in (DENSE, INT8)] == [4, 4]
    assert stock_choices(TORCHS_SPARSE, "sm80")


def test_without_nvcc_one_warning_says_so_and_the_rest_carries_on(asked_for, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", "no-such-nvcc")
    with pytest.warns(CutlassBackendWarning, match="'no-such-nvcc'.*`nvcc` extra") as warnings:
        assert {x.family for x in cutlass_backend.candidates(INT8, *SHAPE, arch="sm80")} == {Family.LEAN}
        with pytest.raises(UnsupportedError, match="nvcc is missing"):
            registry.check(TORCHS_SPARSE, Problem(*SHAPE), Gpu.typical(Arch.SM80))
    assert len(warnings) == 1
    assert cutlass_backend.render(cutlass_backend.candidates(DENSE, *SHAPE, arch="sm80", family="stock")[0])


def test_the_choices_do_not_change_as_the_cache_fills(asked_for):
    before = stock_choices(DENSE, "sm80", (8, 4096, 4096))
    cutlass_backend.build(next(x for x in stock_choices(DENSE, "sm80", (8192, 4096, 4096)) if x not in before))
    assert stock_choices(DENSE, "sm80", (8, 4096, 4096)) == before


def test_an_nvcc_that_is_too_new_for_the_driver_builds_nothing(asked_for, monkeypatch):
    monkeypatch.setattr(locate, "cuda_major", lambda: 12)
    with pytest.warns(CutlassBackendWarning, match="supports only CUDA 12. Upgrade the driver"):
        assert not stock_choices(INT8, "sm80")


def test_nvcc_gets_the_cxx_compiler_and_its_flags(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", "env g++ -pthread")
    assert build.nvcc_host_flags() == ["-ccbin=g++", "-Xcompiler=-pthread"]


def test_nvcc_comes_from_the_setting_then_cuda_home_then_a_wheel_then_path(tmp_path, monkeypatch, fake_nvcc):
    home, wheel, on_path = (install_nvcc(tmp_path / name) for name in ("home", "site/nvidia/cu99", "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", str(on_path.parent))
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    assert locate.nvcc() == fake_nvcc
    monkeypatch.delenv("CUTLASS_BACKEND_NVCC")
    for expected in (home, wheel, on_path):
        assert locate.nvcc() == expected
        expected.unlink()


def test_an_old_nvcc_is_named_and_a_new_one_or_a_flag_is_a_miss(tmp_path, monkeypatch):
    library = cutlass_backend.build(STOCK_SM80_KERNELS[0])
    with monkeypatch.context() as patch:
        patch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
        assert cutlass_backend.build(STOCK_SM80_KERNELS[0]) != library
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", str(install_nvcc(tmp_path / "new", "13.1.0")))
    assert cutlass_backend.build(STOCK_SM80_KERNELS[0]) != library
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", str(install_nvcc(tmp_path / "old", "11.8.0")))
    with pytest.raises(ToolchainError, match="not nvcc 12 or newer"):
        cutlass_backend.build(STOCK_SM80_KERNELS[1])


def test_a_checkout_of_cutlass_replaces_the_packaged_headers(tmp_path, monkeypatch):
    packaged, library = locate.cutlass_headers(), cutlass_backend.build(STOCK_SM80_KERNELS[0])
    monkeypatch.setenv("CUTLASS_BACKEND_CUTLASS_DIR", str(tmp_path))
    with pytest.raises(ToolchainError, match="has no include/cute"):
        locate.cutlass_headers()
    shutil.copytree(packaged, tmp_path / "include")
    with open(tmp_path / "include/cute/config.hpp", "a") as header:
        header.write("// newer\n")
    assert cutlass_backend.build(STOCK_SM80_KERNELS[0]) != library


@pytest.mark.parametrize(("gigabytes", "most_at_once"), [(1, 1), (11, 2)])
def test_memory_limits_how_many_build_at_once(monkeypatch, fake_nvcc, gigabytes, most_at_once):
    assert command.available_bytes() > 2**20
    monkeypatch.setenv("CUTLASS_BACKEND_BUILD_JOBS", "5")
    monkeypatch.setattr(command, "available_bytes", lambda: gigabytes * 2**30)
    for future in registry.start_builds(STOCK_SM80_KERNELS[:5]).values():
        future.result()
    calls = fake_nvcc.with_suffix(".calls").read_text().split()
    assert calls.count("+") == 5
    assert max(2 * calls[:end].count("+") - end for end in range(len(calls))) <= most_at_once


def test_only_sm80_can_be_forced(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_ARCH", "SM_80")
    assert cutlass_backend.settings.arch() == "sm80"
    monkeypatch.setenv("CUTLASS_BACKEND_ARCH", "sm90")
    with pytest.raises(SettingError, match="expected sm80"):
        cutlass_backend.settings.arch()


@pytest.mark.parametrize("spec", [DENSE, INT8, GemmSpec("fp16", **SEMI), GemmSpec("fp16", alignment=2)])
def test_candidates_fit_the_shared_memory_of_sm86(spec):
    for m, n in product((1, 300, 8192), (64, 8192)):
        for kernel in registry.candidates(
            spec, Problem(m, n, 4160), Gpu(Arch.SM80, 84, 7e5, 101_376), family=Family.STOCK
        ):
            assert kernel.config.shared_bytes(spec) <= 101_376
            assert not spec.sparse or kernel.config.tile_k == 64


@pytest.mark.parametrize(
    ("options", "shape", "vector"),
    [
        ({}, (7, 9, 64), 8),
        ({}, (8, 8, 36), 4),
        ({"alignment": 4}, (8, 8, 64), 2),
        ({"b_layout": "row"}, (8, 9, 64), 1),
        ({"a_layout": "column", "b_layout": "row"}, (8, 16, 7), 8),
    ],
)
def test_loads_are_as_wide_as_alignment_and_extents_allow(asked_for, options, shape, vector):
    assert {x.config.vector for x in stock_choices(GemmSpec("bf16", **options), "sm80", shape)} == {vector}


def test_tiles_grow_with_the_problem(asked_for):
    small, large = (stock_choices(DENSE, "sm80", (m, 4096, 4096))[0].config for m in (16, 4096))
    assert small.tile_m == 64
    assert large.tile_m * large.tile_n >= 128 * 128


@pytest.mark.parametrize(
    ("spec", "shape", "reason"),
    [
        (GemmSpec("fp32"), SHAPE, "bf16 or fp16"),
        (GemmSpec("bf16", sparse=True), SHAPE, "only in torch's layout"),
        (GemmSpec("bf16", **SEMI), (8, 48, 64), "multiples of 32 and 64"),
        (GemmSpec("bf16", weights=WeightFormat("int8", scale_dtype="bf16", group_size=64)), SHAPE, "for each channel"),
        (INT8, (8, 8, 24), "multiple of 16"),
    ],
)
def test_refusals_give_their_reason(spec, shape, reason):
    with pytest.raises(UnsupportedError, match=reason):
        cutlass_backend.candidates(spec, *shape, arch="sm80", family="stock")


def test_invalid_configs_never_reach_nvcc(fake_nvcc):
    with pytest.raises(UnsupportedError, match="does not list this tile"):
        cutlass_backend.build(Kernel(DENSE, StockSm80Config(96, 128, 32, 3, 2, 2), "sm80"))
    with pytest.raises(UnsupportedError, match="wider than"):
        cutlass_backend.build(replace(STOCK_SM80_KERNELS[0], spec=GemmSpec("bf16", alignment=4)))
    with pytest.raises(SpecError, match="is for sm80, not sm90"):
        Kernel(DENSE, STOCK_SM80_KERNELS[0].config)
    assert not fake_nvcc.with_suffix(".calls").exists()


def test_kernels_come_back_from_json_and_from_their_names():
    assert all(Kernel.from_json(kernel.to_json()) == kernel for kernel in STOCK_SM80_KERNELS)
    spelt = [STOCK_SM80_KERNELS[index] for index in (0, 1, 2, 5, 7)]
    assert [kernel_named(kernel.name) for kernel in spelt] == spelt
