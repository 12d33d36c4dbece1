"""Real builds, by NVRTC and the C compiler."""

import ctypes
import re
import runpy
import shutil
import subprocess
import threading
from dataclasses import replace

import pytest

import cutlass_backend
from cutlass_backend import templates
from cutlass_backend.errors import BuildError, ToolchainError, UnsupportedError
from cutlass_backend.jit import build, keys, locate
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.launcher import Library, Status, args_format
from tests.builds import LEAN_KERNELS, ONE_OF_EACH_KIND, each_of
from tests.kernels import KERNELS, MIXED_KERNELS


@pytest.mark.slow
@each_of(LEAN_KERNELS, by_default=ONE_OF_EACH_KIND)
def test_kernels_build_with_unserialised_mmas_and_accumulators_in_registers(kernel):
    log = (cutlass_backend.build(kernel).parent / "build.log").read_text()
    assert f"Compiling entry function '{kernel.name}' for '{registry.render(kernel).target}'" in log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 32  # a few addresses, but no accumulators
    assert "(C75" not in log
    assert "warning" not in log


def test_only_the_c_interface_is_exported():
    command = ["nm", "--dynamic", "--defined-only", "--format=posix", cutlass_backend.build(KERNELS[0])]
    symbols = {line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()}
    assert symbols == {f"cutlass_plugin_{name}" for name in ("load", "launch", "workspace_size", "last_error")}


def test_python_packs_the_struct_that_c_declares(tmp_path):
    source = '#include "abi.h"\nint size(void) { return sizeof(CutlassPluginArgs); }'
    command = [*locate.c_compiler(), "-xc", "-", "-shared", f"-I{templates.ROOT}", "-o", tmp_path / "size.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert ctypes.CDLL(tmp_path / "size.so").size() == args_format(2).size == args_format(10).size


@pytest.mark.parametrize(
    ("k", "a", "b", "reason"),
    [
        (64, (4098, 64, 1), (8192, 1, 64), "a does not start on a 16-byte boundary"),
        (64, (4096, 64, 1), (8192, 1, 68), "b has a stride that is not a multiple of 16 bytes"),
        (64, (4096, 1, 64), (8192, 1, 64), "a does not have the layout"),
        (64, (4096, 0, 1), (8192, 1, 64), "a overlaps itself"),
        (0, (4096, 64, 1), (8192, 1, 64), "K is zero"),
        (2**31, (4096, 2**31, 1), (8192, 1, 2**31), "an extent is above"),
    ],
)
def test_the_library_checks_operands_before_it_touches_the_driver(k, a, b, reason):
    library = Library(cutlass_backend.build(KERNELS[0]))
    assert library.launch(args_format(2).pack(64, 64, k, 0, 0, 0, 0, 0, 16384, 64, 1, *a, *b)) == Status.UNSUPPORTED
    assert reason in library.last_error()


def test_the_library_checks_grouped_scales():
    library = Library(cutlass_backend.build(MIXED_KERNELS[1]))
    matrices = 16384, 64, 1, 4096, 256, 1, 8192, 1, 128, 12288, 1, 2
    assert library.launch(args_format(3).pack(64, 64, 256, 0, 0, 0, 0, 0, *matrices)) == Status.UNSUPPORTED
    assert "the matrix of scales does not have the layout" in library.last_error()


def test_a_config_that_the_layout_rules_out_is_refused_before_compiling():
    kernel = replace(KERNELS[1], config=cutlass_backend.LeanConfig(128, 96, 64, 4))
    with pytest.raises(UnsupportedError, match="multiple of 64"):
        cutlass_backend.build(kernel)


def test_a_failed_build_gives_the_first_error_and_keeps_its_log(empty_cache):
    with pytest.raises(BuildError, match='identifier "oops" is undefined') as failure:
        build.build(build.NvrtcSources(device="__global__ void f() { oops; }", host="", target="sm_90a"))
    (log,) = empty_cache.rglob("build.log")
    assert str(log) in str(failure.value)


def test_a_missing_compiler_is_named_but_not_needed_for_cached_kernels(monkeypatch):
    library = cutlass_backend.build(KERNELS[0])
    monkeypatch.setenv("CUTLASS_BACKEND_CC", "no-such-cc")
    assert cutlass_backend.build(KERNELS[0]) == library
    with pytest.raises(ToolchainError, match="'no-such-cc' was not found"):
        build.build(build.NvrtcSources("// never built", "", "sm_90a"))


def test_the_key_follows_headers_flags_and_the_compiler(tmp_path, monkeypatch):
    sources = registry.render(KERNELS[0])
    found = [build._key(sources)]

    monkeypatch.setattr(templates, "ROOT", shutil.copytree(templates.ROOT, tmp_path / "moved"))
    assert build._key(sources) == found[0]
    for header in ("lean/sm90/pipeline.cuh", "driver.h"):
        with open(templates.ROOT / header, "a") as file:
            file.write("// edited\n")
        keys._scan.cache_clear()
        keys._follow.cache_clear()
        keys._fingerprint.cache_clear()
        found.append(build._key(sources))
    monkeypatch.setattr(build, "_DEVICE_FLAGS", (*build._DEVICE_FLAGS, "-lineinfo"))
    found.append(build._key(sources))
    monkeypatch.setattr(locate, "nvrtc_version", lambda: "99.0")
    found.append(build._key(sources))
    assert len(set(found)) == 5


def test_the_key_reaches_the_headers_of_cutlass_and_cccl(monkeypatch):
    scanned = []
    scan = keys._scan
    monkeypatch.setattr(keys, "_scan", lambda path: scanned.append(path) or scan(path))
    keys._follow.cache_clear()
    keys._fingerprint.cache_clear()
    build._key(registry.render(KERNELS[0]))
    for header in ("cute/arch/mma_sm90_gmma.hpp", "cuda/std/type_traits", "/cuda.h"):
        assert any(path.endswith(header) for path in scanned)


def test_the_example_builds(capsys):
    runpy.run_path("examples/describe_a_kernel.py")
    assert "_silu at /" in capsys.readouterr().out


def test_asking_twice_for_a_build_does_not_hold_up_the_others(monkeypatch):
    slow, quick = KERNELS[:2]
    may_finish = threading.Event()
    monkeypatch.setenv("CUTLASS_BACKEND_BUILD_JOBS", "2")
    monkeypatch.setattr(registry, "build", lambda kernel: kernel is quick or may_finish.wait(60))
    try:
        registry.start_builds([slow])
        builds = registry.start_builds([slow, quick])
        assert builds[quick].result(timeout=30)
    finally:
        may_finish.set()
    assert builds[slow].result()
