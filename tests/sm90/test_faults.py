"""A candidate with a real fault, in real autotuning."""

import re
import warnings

import pytest
import torch
from torch.nn import functional

import cutlass_backend
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import CutlassBackendWarning
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import validation
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Family, Problem
from cutlass_backend.spec.ops import usual_spec
from tests.gpu.checks import check, ours_alone, randn
from tests.gpu.faults import FAULTS, spoil
from tests.standalone.programs import run

SPEC, PROBLEM, DEVICE = usual_spec("dense", "bf16", bias=True), Problem(256, 2048, 3520), torch.device("cuda")


@pytest.fixture
def racers(monkeypatch, empty_cache, fresh_inductor):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")
    monkeypatch.setenv("CUTLASS_BACKEND_STALL_SECONDS", "2")
    return registry.candidates(SPEC, PROBLEM, gpu_of(DEVICE), family=Family.LEAN)


def run_layer(layer):
    """Its kernels, and our warnings."""
    m, n, k, _ = PROBLEM
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        ours = check(layer, functional.linear, randn(m, k), randn(n, k), randn(n))
    return ours, [str(each.message) for each in caught if each.category is CutlassBackendWarning]


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_candidate_is_dropped_and_the_job_goes_on(racers, monkeypatch, name):
    faulty, good = racers
    spoil(faulty, FAULTS[name], monkeypatch)
    ours, (message,) = run_layer(ours_alone(functional.linear))
    assert ours == [good.name]
    assert re.search(f"{faulty.name} was dropped: .*{FAULTS[name].cause}", message), message
    if name != "build":
        status, _ = run(re.search(r"\. (\S+) reproduces it", message)[1], "--rounds", "0", "--timeout", "2")
        assert status == (1 if name in ("wrong", "overrun") else 3)
        assert validation.not_rejected(racers, DEVICE) == [good]


@pytest.mark.whole_pool
def test_eager_calls_are_protected_too(racers, monkeypatch):
    faulty = Tuner(Job(Way.EAGER, SPEC, (PROBLEM,)), gpu_of(DEVICE)).pool.best(PROBLEM)
    spoil(faulty, FAULTS["illegal address"], monkeypatch)
    ours, (message,) = run_layer(cutlass_backend.linear)
    assert ours == [next(kernel.name for kernel in racers if kernel != faulty)]
    assert f"{faulty.name} was dropped" in message


def test_right_candidates_pass_in_the_worker_alone(racers, monkeypatch):
    monkeypatch.setattr(validation, "check_alone", lambda *_: pytest.fail("the worker did not run"))
    assert validation.validated(racers, PROBLEM, DEVICE) == racers


@pytest.mark.parametrize("name", ["wrong", "overrun"])
def test_the_check_in_this_process_catches_what_does_not_crash(racers, monkeypatch, name):
    monkeypatch.setenv("CUTLASS_BACKEND_WORKER", "0")
    spoil(racers[0], FAULTS[name], monkeypatch)
    with pytest.warns(CutlassBackendWarning, match=f"{racers[0].name} was dropped"):
        assert validation.validated(racers, PROBLEM._replace(m=250), DEVICE) == racers[1:]
