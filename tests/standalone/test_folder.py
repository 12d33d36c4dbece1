"""Real folders: what they hold, how they link, and that they rebuild."""

import json
import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest

import cutlass_backend
from cutlass_backend.errors import BuildError, FolderError, SpecError, ToolchainError, UnsupportedError
from cutlass_backend.jit import command, locate
from cutlass_backend.kernels import registry
from cutlass_backend.standalone.manifest import Case
from tests.builds import each_of, first_of_each
from tests.kernels import KERNELS, MIXED_KERNELS
from tests.standalone.programs import dynamic_section, manifest_of, run
from tests.supported import OP_KERNELS, RAGGED

AWKWARD = "a b,c'd\"e$f#g\\#;(h)"
PLAIN = KERNELS[0]


def write(folder, kernel=PLAIN, **options):
    return cutlass_backend.repro(kernel, folder, shape=RAGGED, **options)


def make(folder, *arguments):
    """With no Python on the path, and no variable that leads to a header or a library."""
    tools = folder.parent / "tools"
    tools.mkdir(exist_ok=True)
    for name in ("make", "cc", "gcc", "g++", "as", "ld", "find", "rm"):
        if not (tools / name).exists():
            (tools / name).symlink_to(shutil.which(name))
    child = subprocess.run(
        ["make", "-j2", *arguments], cwd=folder, env={"PATH": str(tools)}, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    return child.stdout


def machine_code(folder, kernel):
    command = ["readelf", f"--hex-dump=.text.{kernel.name}", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@each_of(OP_KERNELS, by_default=first_of_each(lambda kernel: kernel.arch, OP_KERNELS))
def test_a_moved_folder_rebuilds_the_same_machine_code_from_its_own_headers(tmp_path, kernel):
    folder = write(tmp_path / "first", kernel).parent.rename(tmp_path / AWKWARD)
    assert all((folder / name).read_text() == text for name, text in cutlass_backend.render(kernel).items())
    assert "Nothing to be done" in make(folder)
    original = machine_code(folder, kernel)
    make(folder, "--always-make", "kernel.so")
    assert machine_code(folder, kernel) == original
    assert len(original) > 10_000


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")
@each_of([PLAIN, MIXED_KERNELS[-1]], by_default=[PLAIN])
def test_nvcc_rebuilds_it_too(tmp_path, kernel):
    write(tmp_path, kernel)
    assert "nvcc kernel.cu" in subprocess.check_output(["make", "COMPILER=nvcc"], cwd=tmp_path, text=True)
    assert "nvrtc_compile" in subprocess.check_output(["make", "--dry-run", "CC=true"], cwd=tmp_path, text=True)
    assert kernel.name.encode() in (tmp_path / "kernel.so").read_bytes()
    assert not (tmp_path / "nvrtc_compile").exists()


def test_the_binaries_rebuild_around_the_same_machine_code_without_nvrtc(tmp_path):
    folder = write(tmp_path / "folder").parent
    (folder / "kernel.cu").touch()  # as a copy may
    make(folder, "host", "NVRTC_DIR=/nowhere", "CUDA_HOME=/nowhere", "CFLAGS=-g", "CXXFLAGS=-O0")
    assert (folder / "kernel.cubin").read_bytes() in (folder / "kernel.so").read_bytes()
    assert run(folder / "repro", CUDA_VISIBLE_DEVICES="")[0] == 4


def test_the_manifest_and_the_licences(tmp_path):
    assert write(tmp_path, seed=5) == tmp_path / "repro"
    manifest = manifest_of(tmp_path)
    assert cutlass_backend.Kernel.from_json(manifest["kernel"]) == PLAIN
    assert (manifest["version"], manifest["seed"], manifest["problem"]) == (1, 5, RAGGED._asdict())
    assert manifest["operands"][1].items() >= {"shape": [1001, 200], "strides": [1, 1008]}.items()
    assert "-arch=sm_90a" in manifest["flags"]["nvrtc"]
    assert all(manifest["versions"][part] for part in ("cutlass_backend", "cutlass", "cccl", "cuda", "nvrtc", "cxx"))
    for origin in {path.name for path in (tmp_path / "include").iterdir()} - {"plugin"}:
        assert (tmp_path / f"licenses/{origin}.txt").stat().st_size > 100
    assert "Redistribution and use" in (tmp_path / "licenses/cutlass.txt").read_text()
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_it_links_little_and_starts_anywhere(tmp_path):
    program = write(tmp_path / "first").parent.rename(tmp_path / AWKWARD) / "repro"
    needed, run_path = dynamic_section(program)
    assert run_path[0] == "$ORIGIN"
    assert os.path.realpath(sysconfig.get_config_var("LIBDIR")) in run_path
    assert any(Path(directory, "libstdc++.so.6").exists() for directory in run_path)
    for library in needed + dynamic_section(program.with_name("kernel.so"))[0]:
        assert not any(word in library for word in ("torch", "python", "cuda", "c10"))

    (tmp_path / "link").symlink_to(program)
    status, report = run(tmp_path / "link", CUDA_VISIBLE_DEVICES="")
    assert (status, report["result"], report["kernel"]) == (4, "no GPU", PLAIN.name)


@pytest.mark.slow
def test_libraries_in_awkward_places_are_linked_and_stubs_are_not(tmp_path, monkeypatch, fakes):
    python, wheel, driver, stubs = (tmp_path / AWKWARD / name for name in ("python", "wheel", "driver", "stubs"))
    for directory in (driver, stubs):
        shutil.copytree(fakes, directory, symlinks=True)
    python.mkdir()
    wheel.mkdir()
    for library in locate.nvrtc().parent.glob("libnvrtc*.so.*"):  # versioned names only
        (wheel / library.name).symlink_to(library)
    nvrtc, config_var = wheel / locate.nvrtc().name, sysconfig.get_config_var
    monkeypatch.setattr(locate, "nvrtc", lambda: nvrtc)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: str(python) if name == "LIBDIR" else config_var(name))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{stubs}:{tmp_path}:{tmp_path / 'link'}")
    (tmp_path / "link").symlink_to(driver)

    program = write(tmp_path / "folder")
    built = dynamic_section(program)
    assert built[1][2:] == [str(python), str(driver)]
    assert run(program, FAKE_MAJOR="7")[1]["gpu"] == 'Fake "GPU"'
    make(program.parent, "clean")
    make(program.parent)
    assert dynamic_section(program) == built
    assert dynamic_section(program.with_name("nvrtc_compile"))[1][0] == str(wheel)


def test_a_run_path_takes_no_stub_and_no_colon(tmp_path):
    directories = [tmp_path / name for name in ("lib", "lib/stubs", "a:b")]
    for directory in directories:
        directory.mkdir()
    assert command.usable([*directories, None, tmp_path / "missing"]) == directories[:1]


def test_a_folder_in_use_is_refused_and_force_keeps_what_is_not_ours(tmp_path):
    folder = tmp_path / "folder"
    (folder / "include").mkdir(parents=True)
    (folder / "include/mine.h").write_text("mine")
    (tmp_path / "elsewhere").write_text("mine")
    (folder / "kernel.cu").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(FolderError, match="is not empty"):
        write(folder)
    assert not (folder / "repro").exists()
    write(folder, force=True)
    write(folder, KERNELS[1], force=True)
    assert manifest_of(folder)["name"] == KERNELS[1].name
    assert (folder / "include/mine.h").read_text() == (tmp_path / "elsewhere").read_text() == "mine"
    with pytest.raises(FolderError, match="Not a directory"):
        write(tmp_path / "elsewhere", force=True)


def test_a_failed_build_gives_the_first_error_and_the_log_and_writes_nothing(tmp_path, monkeypatch):
    broken = replace(registry.render(PLAIN), device="__global__ void f() { oops; }")
    monkeypatch.setattr(registry, "render", lambda _: broken)
    with pytest.raises(BuildError, match='"oops" is undefined') as failure:
        write(tmp_path / "folder")
    assert "oops" in Path(str(failure.value).partition("(log: ")[2][:-1]).read_text()
    assert not (tmp_path / "folder").exists()


def test_a_missing_cxx_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", "no-such-c++")
    with pytest.raises(ToolchainError, match="set CUTLASS_BACKEND_CXX"):
        write(tmp_path)


@pytest.mark.parametrize(
    ("kernel", "options", "error", "cause"),
    [
        (PLAIN, {}, SpecError, "needs a shape"),
        (PLAIN, {"shape": (8, 8)}, SpecError, "three whole numbers"),
        (PLAIN, {"shape": (8, 0, 8)}, UnsupportedError, "is empty"),
        (PLAIN, {"shape": RAGGED, "seed": -1}, SpecError, "the seed"),
        (PLAIN, {"shape": RAGGED, "operands": []}, SpecError, "not both"),
        (PLAIN, {"operands": [1, 2]}, SpecError, "of type Tensor"),
        (PLAIN.spec, {"shape": RAGGED}, SpecError, "of type Kernel"),
    ],
)
def test_bad_arguments_are_named(tmp_path, kernel, options, error, cause):
    with pytest.raises(error, match=cause):
        cutlass_backend.repro(kernel, tmp_path, **options)


def test_a_version_1_manifest_still_runs(fake_gpu):
    fake_gpu.install(Case(PLAIN, RAGGED))
    golden = shutil.copy(
        Path(__file__).parents[1] / "fixtures/repro_manifest_v1.json", fake_gpu.folder / "manifest.json"
    )
    _, report = fake_gpu.run()
    assert (report["kernel"], report["unwritten_values"]) == (json.loads(golden.read_text())["name"], 16 * 256)
