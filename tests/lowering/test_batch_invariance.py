"""What may compete when a row's bits must not depend on its batch. tests/gpu/invariance.py compares the bits."""

import pytest
import torch
from torch._inductor import config
from torch.nn import functional

from cutlass_backend import CutlassBackendWarning, GemmSpec, WeightFormat
from cutlass_backend.autotune import jobs
from cutlass_backend.autotune.pool import ranges
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.eager import forget_choices
from cutlass_backend.spec import Arch, Gpu, Problem
from tests.lowering.test_choices import DENSE, K, N, compile_at, eager_at, fused, plain
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_selection import ALL_THREE, makers

INT4 = GemmSpec("bf16", weights=WeightFormat("int4", scale_dtype="bf16", group_size=128))


@pytest.fixture(autouse=True)
def _invariant(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_BATCH_INVARIANT", "1")
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "3")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    forget_choices()
    yield
    forget_choices()


def kernels_for_every_m(spec, arch):
    job = jobs.Job(jobs.Way.SYMBOLIC, spec, tuple(ranges(spec, Problem(1, N, 8192), 512)))
    return Tuner(job, Gpu.typical(arch)).to_build


def is_unsplit_wgmma(kernel):
    return hasattr(kernel.config, "pingpong") and kernel.config.split_k == 1


@pytest.mark.parametrize("spec", [DENSE, INT4], ids=["dense", "int4"])
def test_hopper_tunes_among_wgmma_kernels_that_do_not_split_k(spec, monkeypatch):
    kernels = kernels_for_every_m(spec, Arch.SM90)
    assert len(kernels) > 1
    assert all(map(is_unsplit_wgmma, kernels))
    monkeypatch.delenv("CUTLASS_BACKEND_BATCH_INVARIANT")
    assert not all(map(is_unsplit_wgmma, kernels_for_every_m(spec, Arch.SM90)))


def test_ampere_has_one_kernel_for_every_m():
    assert len(kernels_for_every_m(INT4, Arch.SM80)) == 1


@pytest.mark.parametrize("m", [1, None])
@pytest.mark.parametrize("function", [plain, fused])
def test_no_other_backend_wins_and_nothing_is_fused(lowering, m, function):
    lowering.winner = "mm|triton|aten"
    plan = compile_at(lowering, m, function, UNTIMED_FUSION | ALL_THREE)
    assert plan.spec == DENSE
    assert all(is_unsplit_wgmma(kernel) for _, kernel in plan.ranges)
    assert not any("triton" in makers(names) for names in lowering.autotuned)


def test_fp8_2_4_kernels_all_promote_after_the_same_depth():
    spec = GemmSpec("bf16", operands="fp8", sparse=True)
    job = jobs.Job(jobs.Way.SYMBOLIC, spec, tuple(ranges(spec, Problem(1, 4096, 2176), 1024)))
    assert {kernel.config.tile_k for kernel in Tuner(job, Gpu()).to_build} == {256}


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    "function",
    [lambda x, w, b: functional.linear(x[:, -1:], w, b), lambda x, w, b: functional.linear(x[:, 0], w) + b],
    ids=["strided at some sizes", "an add that Inductor would merge"],
)
def test_a_bias_is_always_added_apart(lowering, function, batch):
    operands = lowering.tensor(batch, 3, K), lowering.tensor(N, K), lowering.tensor(N)
    lowering.compile(function, *operands, options=UNTIMED_FUSION)
    assert [plan.spec for plan in lowering.plans] == [DENSE]


def test_single_rows_stay_a_gemm_under_coordinate_descent(lowering):
    options = UNTIMED_FUSION | {"coordinate_descent_tuning": True}
    lowering.compile(torch.bmm, lowering.tensor(4, 1, K), lowering.tensor(4, K, N), options=options)
    assert [plan.spec.batched for plan in lowering.plans] == [True]


@pytest.mark.skipif(not hasattr(config, "batch_invariant"), reason="this torch has no such option")
def test_inductors_option_does_the_same_for_one_graph(lowering, monkeypatch):
    monkeypatch.delenv("CUTLASS_BACKEND_BATCH_INVARIANT")
    lowering.winner = "mm|triton|aten"
    (kernel,) = compile_at(lowering, 1, plain, ALL_THREE | {"batch_invariant": True}).kernels
    assert is_unsplit_wgmma(kernel)


def test_a_pin_is_passed_over_with_a_warning(lowering, pin):
    pin(f"1-8x{N}x{K} aten_dense_bf16_rc")
    with pytest.warns(CutlassBackendWarning, match="batch-invariant mode chooses its own kernels"):
        assert is_unsplit_wgmma(eager_at(1))


def test_a_gemm_that_we_decline_says_so(lowering):
    with pytest.warns(CutlassBackendWarning, match="is not batch-invariant, because a has strides"):
        assert compile_at(lowering, 16, pitch=K + 1) is None


@pytest.mark.parametrize("is_invariant", [False, True])
def test_a_recorded_run_keeps_its_own_mode(is_invariant):
    job = jobs.Job(jobs.Way.EAGER, DENSE, (Problem(1, N, K),), is_batch_invariant=is_invariant)
    assert jobs.Job.loads(job.dumps()) == job
