"""Lean kernels under other releases of NVRTC and CUTLASS. `scripts/test-cuda12` runs this without torch."""

import shutil

import pytest

import cutlass_backend
from cutlass_backend import settings
from cutlass_backend.jit import locate, nvrtc
from cutlass_backend.kernels import registry
from tests.ampere_kernels import AMPERE_KERNELS
from tests.builds import BLACKWELL_MAINLOOPS, ONE_OF_EACH_KIND, ONE_OF_EACH_MAINLOOP, each_of
from tests.kernels import KERNELS, MIXED_KERNELS
from tests.test_build_server import HAS_PCH


def log_of(kernel):
    return cutlass_backend.build(kernel).with_name("build.log").read_text()


@pytest.mark.slow
@each_of(ONE_OF_EACH_KIND, by_default=ONE_OF_EACH_MAINLOOP)
def test_each_kind_builds_with_unserialised_wgmmas(kernel):
    log = log_of(kernel)
    assert f"Compiling entry function '{kernel.name}'" in log
    assert "(C75" not in log  # ptxas's numbers for "wgmma.mma_async instructions are serialized"
    assert "warning" not in log


@pytest.mark.slow
@pytest.mark.skipif(not HAS_PCH, reason="Blackwell needs NVRTC 12.8, as precompiled headers do")
@each_of(BLACKWELL_MAINLOOPS, by_default=BLACKWELL_MAINLOOPS)
def test_blackwells_kernels_build(kernel):
    assert f"Compiling entry function '{kernel.name}' for '{registry.render(kernel).target}'" in log_of(kernel)


@pytest.mark.slow
def test_the_compile_server_changes_no_byte(tmp_path, monkeypatch):
    sources, cubins = registry.render(MIXED_KERNELS[0]), set()
    for name in ("first", "forked", "alone"):
        if name == "alone":
            monkeypatch.setattr(nvrtc, "_server_for", lambda *_: None)
        (directory := tmp_path / name).mkdir()
        (directory / nvrtc.SOURCE).write_text(sources.device)
        nvrtc.compile_in(directory, sources.flags["nvrtc"])
        cubins.add((directory / nvrtc.CUBIN).read_bytes())
    assert len(cubins) == 1
    assert ("using precompiled header" in (tmp_path / "forked/build.log").read_text()) == HAS_PCH


def test_kernels_build_with_the_include_cycle_of_cutlass_4_4(tmp_path, monkeypatch):
    """There, platform.h includes tfloat32.h, which needs FP_NAN from a header that includes platform.h."""
    headers = shutil.copytree(locate.cutlass_headers(), tmp_path / "include")
    platform = headers / "cutlass/platform/platform.h"
    platform.write_bytes(platform.read_bytes().replace(b"#pragma once", b'#pragma once\n#include "cutlass/tfloat32.h"'))
    monkeypatch.setenv(settings.cutlass_dir.variable, str(tmp_path))
    for kernel in (KERNELS[0], AMPERE_KERNELS[11]):
        assert f"-I{headers} " in log_of(kernel)
