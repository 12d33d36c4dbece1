"""The parts of tuning that need no GPU."""

from math import inf

import pytest
import torch

from cutlass_backend import Epilogue, GemmSpec, candidates
from cutlass_backend.errors import CutlassBackendWarning, MismatchError
from cutlass_backend.runtime import reference, trial
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import Problem
from cutlass_backend.tuning import ranges, timer, tuner
from tests.kernels import KERNELS
from tests.lowering.on_cpu import Gate
from tests.test_reference import FORMS

PROBLEM = Problem(16, 64, 128)
DEVICE = torch.device("cuda:0")


@pytest.fixture
def races(monkeypatch, empty_cache):
    """The outcomes that the next races will have."""
    outcomes = []
    Gate().install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(tuner, "_race", lambda _s, _p, entrants, _d: dict(zip(entrants, outcomes.pop(0), strict=True)))
    return outcomes


def measure():
    return tuner.measure(KERNELS[0].spec, PROBLEM, [KERNELS[0], None], DEVICE)


def test_a_race_is_remembered_until_the_gpu_or_a_setting_changes(races, monkeypatch):
    races += [1.0, 2.0], [4.0, 3.0], [5.0, 6.0]
    assert measure() == measure() == {KERNELS[0]: 1.0, None: 2.0}
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H200")
    assert tuner.winner(measure()) is None
    monkeypatch.setenv("CUTLASS_BACKEND_PDL", "off")
    assert measure()[None] == 6.0


def test_a_failure_is_not_remembered(races):
    races += [inf, 2.0], [1.0, 2.0]
    assert [tuner.winner(measure()) for _ in range(2)] == [None, KERNELS[0]]


def test_a_clock_step_does_not_reorder_contenders():
    # The clock drops by a tenth in the fourth round, after the slower contender has had its turn.
    slower, faster = [101] * 4 + [111.1] * 3, [100] * 3 + [110] * 4
    levelled = timer.level([slower, faster])
    assert levelled[0] / levelled[1] == pytest.approx(1.01)


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1000])
def test_the_check_passes_rounding_and_catches_a_bad_corner(wrong):
    spec = GemmSpec("bf16", epilogue=(Epilogue.acc() + Epilogue.input(0, "row", "bf16")).apply("relu"))
    a, b, bias = RandomOperands(spec, torch.device("cpu"))(Problem(700, 300, 100))
    out = torch.addmm(bias, a, b).relu()
    right = Reference(spec, a, b, bias)
    right.check("right", out)
    out[-1, -1] = wrong
    with pytest.raises(MismatchError, match="got 1 of"):
        right.check("wrong", out)


@pytest.mark.parametrize("form", ["stores", "gated_int4", "parts", "masked_bmm", "int32"])
def test_a_race_admits_a_right_kernel_and_drops_one_that_writes_nothing(monkeypatch, form):
    spec, problem = FORMS[form], Problem(16, 96, 128, 2)
    right, idle = candidates(spec, *problem[:3])[:2]

    def launcher(kernel, _device):
        return lambda *operands, out: kernel == right and reference.run(spec, *operands, out=out)

    def rank(contenders, copies):
        return {kernel: contender(*copies[1]) or 1.0 for kernel, contender in contenders.items()}

    monkeypatch.setattr(trial, "Launcher", launcher)
    monkeypatch.setattr(timer, "weight_copies", lambda weight, _m: [weight, [x.clone() for x in weight]])
    monkeypatch.setattr(timer, "rank", rank)
    with pytest.warns(CutlassBackendWarning, match="was dropped: it got"):
        times = tuner._race(spec, problem, [right, idle, None], torch.device("cpu"))
    assert times == {right: 1, idle: inf, None: 1}


def test_the_ranges_of_a_large_batch_stop_early():
    assert [ranges.bounds(FORMS["bmm"], 1024, batches=batches)[-1] for batches in (1, 64, 4096)] == [8192, 1024, 256]
