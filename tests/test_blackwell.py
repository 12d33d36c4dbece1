"""Blackwell's kernels: the `mma.sync` ones, ranked for its shared memory and built for its own targets."""

import re
from dataclasses import replace

import pytest

import cutlass_backend
from cutlass_backend import GemmSpec, Kernel
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import AmpereConfig, registry
from cutlass_backend.kernels.kernel import kernel_named
from cutlass_backend.spec import Arch, DType, Gpu, Problem
from cutlass_backend.spec.ops import OPS, usual_spec
from tests.builds import BLACKWELL, BLACKWELL_KERNELS, BLACKWELL_MAINLOOPS, each_of

SPARSE = GemmSpec("bf16", sparse=True)
DEEP = AmpereConfig(256, 128, 64, 6, 4, 2, 1)  # 204 KB


@pytest.mark.slow
@each_of(BLACKWELL_KERNELS, by_default=BLACKWELL_MAINLOOPS)
def test_kernels_build_for_their_own_target_with_accumulators_in_registers(kernel):
    log = cutlass_backend.build(kernel).with_name("build.log").read_text()
    assert f"Compiling entry function '{kernel.name}' for 'sm_{kernel.arch.removeprefix('sm')}'" in log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 32
    assert "warning" not in log


@pytest.mark.parametrize("kernel", BLACKWELL_KERNELS, ids=lambda kernel: kernel.name)
def test_the_source_is_that_of_sm80(kernel):
    ampere = replace(kernel, arch=Arch.SM80)
    renamed = {name: text.replace(ampere.name, kernel.name) for name, text in cutlass_backend.render(ampere).items()}
    assert cutlass_backend.render(kernel) == renamed


@pytest.mark.parametrize("arch", BLACKWELL)
@pytest.mark.parametrize("op", OPS)
def test_candidates_fit_the_arch_and_their_names_spell_them_out(arch, op):
    for m in (1, 48, 4096):
        for kernel in cutlass_backend.candidates(usual_spec(op, DType.BF16), m, 4096, 4096, arch=arch):
            assert kernel.arch is arch
            assert kernel_named(kernel.name) == kernel == Kernel.from_json(kernel.to_json())
            assert cutlass_backend.render(kernel)


def test_only_sm100_holds_the_deepest_pipelines():
    kernel, problem = Kernel(SPARSE, DEEP, "sm100"), Problem(4096, 4096, 4096)
    assert DEEP in AmpereConfig.search_space(SPARSE, problem, Gpu.typical(Arch.SM100))
    assert registry.render(kernel).target == "sm_100"
    assert [kernel.can_run(problem, Gpu.typical(arch)) for arch in BLACKWELL] == [True, False]
    with pytest.raises(UnsupportedError, match="shared memory, which no sm120 GPU has"):
        registry.render(replace(kernel, arch=Arch.SM120))


def test_a_later_minor_version_names_the_kernels_that_it_runs():
    assert list(map(Arch, ["sm_100", "SM103", "120", "sm_121"])) == [Arch.SM100, Arch.SM100, Arch.SM120, Arch.SM120]
