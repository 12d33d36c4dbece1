"""Real libraries in a cache that ranks share, that goes stale, or that is deployed without compilers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from cutlass_backend import settings
from cutlass_backend.errors import CacheError, ToolchainError
from cutlass_backend.jit import archive, build, inventory, keys, locate
from cutlass_backend.kernels import registry
from cutlass_backend.standalone import runner
from tests.caches import make_read_only, python
from tests.kernels import KERNELS
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.test_stock import install_nvcc

TINY = build.NvrtcSources(
    "__global__ void f() {}", '__attribute__((visibility("default"))) int answer(void) { return 42; }', "sm_90a"
)
RANK = f"""
import ctypes
from cutlass_backend.jit.build import build
from cutlass_backend.jit.build import NvrtcSources

print(ctypes.CDLL(build({TINY!r})).answer())
"""
DEPLOYMENT = """
import json, sys
import cutlass_backend
from cutlass_backend.cli.main import main
from cutlass_backend.errors import CacheError, UnsupportedError
from cutlass_backend.standalone import runner

lean, stock, missing = (cutlass_backend.Kernel.from_json(json.loads(text)) for text in sys.argv[1:])
print(cutlass_backend.build(lean), cutlass_backend.build(stock), runner.build(), runner.build_worker())
try:
    cutlass_backend.build(missing)
except CacheError as error:
    print(error)

def no_gpu():  # without importing torch
    raise UnsupportedError("no GPU")

sys.modules["cutlass_backend.cli.doctor"].require_gpu = no_gpu
main(["doctor"])
"""


def install_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def install_cxx(path, version="1"):
    """A stand-in, since the programs take many seconds to build."""
    return install_script(path, f'case "$1" in -*) echo {version};; *) echo "#!/bin/true" > "$3";; esac')


@pytest.mark.slow
def test_eight_ranks_load_one_build_after_a_kill_and_again_after_truncation(empty_cache, tmp_path, monkeypatch):
    def run_ranks(count, meanwhile=lambda: None):
        ranks = [subprocess.Popen([sys.executable, "-c", RANK], stdout=subprocess.PIPE) for _ in range(count)]
        meanwhile()
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == [b"42\n"] * count
        return len((tmp_path / "cc.calls").read_text())

    os.mkfifo(started := tmp_path / "stuck.started")
    stuck = install_script(tmp_path / "stuck", 'echo half > kernel.so; echo $$ > "$0.started"; exec sleep 300')
    victim = subprocess.Popen([sys.executable, "-c", RANK], env=os.environ | {"CUTLASS_BACKEND_CC": stuck})
    orphan = int(started.read_text())
    counting = install_script(tmp_path / "cc", f'echo >> "$0.calls"; exec {" ".join(locate.c_compiler())} "$@"')
    monkeypatch.setenv("CUTLASS_BACKEND_CC", counting)
    try:
        assert run_ranks(8, meanwhile=victim.kill) == 1
    finally:
        os.kill(orphan, signal.SIGKILL)
        victim.wait()
    os.truncate(build.find(TINY), 1000)
    assert run_ranks(2) == 2
    assert not list(empty_cache.rglob("*draft*"))


def test_another_release_template_or_libc_is_a_miss(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", str(install_nvcc(tmp_path / "cuda")))
    lean, stock = registry.render(KERNELS[0]), registry.render(STOCK_SM80_KERNELS[0])
    edited = (
        replace(lean, device=f"{lean.device}\n"),
        replace(lean, host=""),
        replace(stock, source=f"{stock.source}\n"),
    )
    found = [sources.key() for sources in (lean, stock, *edited)] + [runner._key(runner.WORKER_MAIN, ())]
    for module, name, value in [(keys, "__version__", "99"), (locate, "host", lambda: ("x86_64", "glibc 9"))]:
        monkeypatch.setattr(module, name, value)
        found += lean.key(), stock.key(), runner._key(runner.WORKER_MAIN, ())
    assert len(set(found)) == len(found) == 12


def test_without_nvcc_the_kernels_of_every_nvcc_are_found(empty_cache, tmp_path, monkeypatch):
    libraries = {}
    for kernel, version in zip(STOCK_SM80_KERNELS, ["12.8.1", "13.0.1"], strict=False):
        monkeypatch.setenv("CUTLASS_BACKEND_NVCC", str(install_nvcc(tmp_path / version, version)))
        libraries[kernel] = registry.build(kernel)
    assert build.find(registry.render(STOCK_SM80_KERNELS[0])) is None
    monkeypatch.setenv("CUTLASS_BACKEND_NVCC", "no-such-nvcc")
    assert {kernel: registry.build(kernel) for kernel in libraries} == libraries
    with pytest.raises(ToolchainError, match="no-such-nvcc"):
        registry.build(STOCK_SM80_KERNELS[2])


def test_the_worker_is_found_wherever_its_sources_and_compiler_are(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", "no-such-c++")
    for program in (runner.build, runner.build_worker):
        with pytest.raises(ToolchainError, match=r"Install g\+\+, or set CUTLASS_BACKEND_CXX"):
            program()
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", install_cxx(tmp_path / "c++"))
    repro, worker = runner.build(), runner.build_worker()
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", install_cxx(tmp_path / "newer", "2"))
    assert runner.build() != repro
    monkeypatch.setattr(runner, "SOURCES", shutil.copytree(runner.SOURCES, tmp_path / "moved"))
    monkeypatch.setattr(subprocess, "Popen", None)
    assert runner.build_worker() == worker


@pytest.mark.slow
def test_a_deployment_runs_from_an_imported_read_only_cache_without_compilers(empty_cache, tmp_path, monkeypatch):
    kernels = KERNELS[0], STOCK_SM80_KERNELS[0]
    with monkeypatch.context() as builder:
        builder.setenv(settings.cache_dir.variable, str(tmp_path / "warmed"))
        builder.setenv("CUTLASS_BACKEND_NVCC", str(install_nvcc(tmp_path / "cuda")))
        builder.setenv("CUTLASS_BACKEND_CXX", install_cxx(tmp_path / "c++"))
        built = [*map(registry.build, kernels), runner.build(), runner.build_worker()]
        archive.export(tmp_path / "cache.zip")
    archive.merge(tmp_path / "cache.zip")
    make_read_only(empty_cache)
    absent = dict.fromkeys(["CUTLASS_BACKEND_CC", "CUTLASS_BACKEND_CXX", "CUTLASS_BACKEND_NVCC"], "absent")
    described = [kernel.to_json() for kernel in (*kernels, KERNELS[1])]
    out = python(DEPLOYMENT, *map(json.dumps, described), obeying_modes=True, **absent)
    found, refusal, *report = out.splitlines()
    assert found.split() == [str(empty_cache / path.relative_to(tmp_path / "warmed")) for path in built]
    assert all(os.access(program, os.X_OK) for program in found.split()[2:])
    assert "fill this one beforehand with `cutlass-backend warm`" in refusal
    report = " ".join(" ".join(report).split())
    assert f"cache ok {empty_cache} is read-only" in report
    assert "C compiler absent" in report
    assert "build absent the read-only cache lacks it" in report


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("LC_ALL=C exec head -c 1 /dev/zero > /dev/full", CacheError, "No space left on device. Make room"),
        (None, ToolchainError, "does not run: Exec format error"),
    ],
)
def test_a_full_disk_or_a_broken_compiler_is_not_blamed_on_the_kernel(
    empty_cache, tmp_path, monkeypatch, script, error, message
):
    monkeypatch.setenv("CUTLASS_BACKEND_CC", install_script(tmp_path / "cc", script))
    if not script:
        (tmp_path / "cc").write_bytes(b"for another machine")
    with pytest.raises(error, match=message):
        build.build(TINY)
    assert not inventory.items()
    assert not list(empty_cache.rglob("*draft*"))


@pytest.mark.parametrize(
    ("part", "lookup", "package"),
    [
        ("_packaged_cutlass", "importlib.util.find_spec", "nvidia-cutlass"),
        ("cuda_headers", "cuda.pathfinder.find_nvidia_header_directory", "nvidia-cuda-runtime"),
        ("cccl_headers", "cuda.pathfinder.find_nvidia_header_directory", "nvidia-cuda-cccl"),
    ],
)
def test_missing_headers_name_their_package(monkeypatch, part, lookup, package):
    locate.search_path()  # the others are remembered
    getattr(locate, part).cache_clear()
    monkeypatch.setattr(lookup, lambda _: None)
    with pytest.raises(ToolchainError, match=f"missing. Run `pip install {package}`"):
        build.build(TINY)
