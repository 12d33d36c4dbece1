"""Lean kernels under other releases of NVRTC and CUTLASS. `scripts/test-cuda12` runs this without torch."""

import shutil

import pytest

import cutlass_backend
from cutlass_backend import settings
from cutlass_backend.jit import locate
from tests.ampere_kernels import AMPERE_KERNELS
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS


def kind_of(kernel):
    """What decides the code around its MMAs."""
    spec, config = kernel.spec, kernel.config
    operands = spec.sparse, bool(spec.weights), spec.operands, spec.fast_accumulation, spec.tf32
    schedule = getattr(config, "split_k", 1) > 1, getattr(config, "pingpong", False)
    return kernel.arch, type(config), operands, spec.gated, spec.batched, schedule


LISTED = KERNELS + MIXED_KERNELS + SPARSE_KERNELS + FEATURE_KERNELS + AMPERE_KERNELS
ONE_OF_EACH_KIND = list({kind_of(kernel): kernel for kernel in LISTED}.values())


def log_of(kernel):
    return cutlass_backend.build(kernel).with_name("build.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ONE_OF_EACH_KIND, ids=lambda kernel: kernel.name)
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
