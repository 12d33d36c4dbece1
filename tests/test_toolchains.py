"""Lean kernels under other releases of NVRTC and CUTLASS. `scripts/test-cuda12` runs this without torch."""

import shutil

import pytest

import cutlass_backend
from cutlass_backend import settings
from cutlass_backend.jit import locate
from tests.ampere_kernels import AMPERE_KERNELS
from tests.builds import ONE_OF_EACH_KIND, ONE_OF_EACH_MAINLOOP, each_of
from tests.kernels import KERNELS


def log_of(kernel):
    return cutlass_backend.build(kernel).with_name("build.log").read_text()


@pytest.mark.slow
@each_of(ONE_OF_EACH_KIND, by_default=ONE_OF_EACH_MAINLOOP)
def test_each_kind_builds_with_unserialised_wgmmas(kernel):
    log = log_of(kernel)
    assert f"Compiling entry function '{kernel.name}'" in log
    assert "(C75" not in log  # ptxas's numbers for "wgmma.mma_async instructions are serialized"
    assert "warning" not in log


def test_kernels_build_with_the_include_cycle_of_cutlass_4_4(tmp_path, monkeypatch):
    """There, platform.h includes tfloat32.h, which needs FP_NAN from a header that includes platform.h."""
    headers = shutil.copytree(locate.cutlass_headers(), tmp_path / "include")
    platform = headers / "cutlass/platform/platform.h"
    platform.write_bytes(platform.read_bytes().replace(b"#pragma once", b'#pragma once\n#include "cutlass/tfloat32.h"'))
    monkeypatch.setenv(settings.cutlass_dir.variable, str(tmp_path))
    for kernel in (KERNELS[0], AMPERE_KERNELS[-1]):
        assert f"-I{headers} " in log_of(kernel)
