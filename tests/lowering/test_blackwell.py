"""Compiling for a pretend Blackwell card."""

import pytest
import torch

from cutlass_backend import CutlassBackendWarning
from cutlass_backend.cli import self_test
from cutlass_backend.cli.main import main
from cutlass_backend.jit import locate
from cutlass_backend.kernels import AmpereConfig, DecodeConfig, registry
from cutlass_backend.runtime import validation
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Arch
from cutlass_backend.standalone import runner
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_mixed import WITH_ATEN, launches, packed_int4, packed_linear
from tests.lowering.test_selection import ALONE
from tests.lowering.test_sparse import sparse_mm, weight

DEVICE = torch.device("cuda:0")
CARDS = {100: (Arch.SM100, 232_448), 103: (Arch.SM100, 232_448), 120: (Arch.SM120, 101_376), 121: (Arch.SM120, 101_376)}


def insert(lowering, capability):
    lowering.card.major, lowering.card.minor = divmod(capability, 10)
    arch, lowering.card.shared_memory_per_block_optin = CARDS[capability]
    return arch


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize(("function", "operands"), [(packed_linear, packed_int4), (sparse_mm, weight)])
def test_a_compressed_weight_runs_on_validated_kernels_at_every_m(lowering, capability, function, operands):
    arch, x = insert(lowering, capability), lowering.tensor(4096, 256)
    lowering.winner = "de(quantize|compress)_mm"
    torch._dynamo.mark_dynamic(x, 0)
    lowering.compile(function, x, *operands(lowering), options=UNTIMED_FUSION | WITH_ATEN)
    assert launches(lowering) == ["cutlass_plugin_"]
    (plan,) = lowering.plans
    assert all(kernel and kernel.arch is arch for _, kernel in plan.ranges)
    assert set(plan.kernels) <= {kernel for kernel, _ in lowering.validator.checked}
    assert all(map(registry.render, plan.kernels))


@pytest.mark.parametrize("capability", [100, 120])
@pytest.mark.parametrize(("winner", "launch"), [("mm", "extern_kernels.mm"), ("cutlass_plugin_", "cutlass_plugin_")])
def test_a_dense_gemm_goes_to_whichever_of_cublas_and_ours_wins(lowering, capability, winner, launch):
    arch, lowering.winner = insert(lowering, capability), winner
    lowering.compile(torch.mm, lowering.tensor(512, 256), lowering.tensor(256, 512), backend="cutlass")
    (timed,) = lowering.autotuned
    assert "mm" in timed and any(name.startswith(f"cutlass_plugin_{arch}_dense_bf16_rr_async_") for name in timed)
    assert launches(lowering) == [launch]


def test_a_card_that_reports_no_memory_clock_is_still_ranked_for(lowering):
    insert(lowering, 121)
    lowering.card.memory_clock_rate = 0
    assert self_test.kernels(gpu_of(DEVICE))


def test_an_nvrtc_from_before_blackwell_is_named(lowering, monkeypatch):
    insert(lowering, 120)
    monkeypatch.setattr(locate, "nvrtc_version", lambda: "12.6")
    with pytest.warns(CutlassBackendWarning, match=r"is NVRTC 12\.6, and sm120 needs 12\.8"):
        code = lowering.compile(torch.mm, lowering.tensor(64, 64), lowering.tensor(64, 64), options=ALONE)
    assert "extern_kernels.mm(" in code


def test_doctor_runs_each_kind_of_kernel_and_reports_the_one_that_fails(lowering, monkeypatch, capsys):
    insert(lowering, 121)
    lowering.validator.faulty, ran = ".*_sparse_", []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(registry, "build", lambda _: "built")
    monkeypatch.setattr(runner, "build_worker", lambda: "built")
    monkeypatch.setattr(validation, "failure_of", lambda *_: "7 values are wrong")
    monkeypatch.setattr(validation, "check_alone", lambda kernel, *_: ran.append(kernel))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    out = capsys.readouterr().out
    assert "sm121, 132 SMs, 99 KB of shared memory" in out
    (failed,) = (line for line in out.splitlines() if "FAILED" in line)
    assert "cutlass_plugin_sm120_sparse_" in failed and "7 values are wrong" in failed
    assert all(f"{kernel.name} matches float64" in out for kernel in ran)
    assert {type(kernel.config) for kernel in ran} == {AmpereConfig, DecodeConfig}
