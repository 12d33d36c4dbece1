"""Validation in the background, and transfers of many pieces."""

import threading
from contextlib import nullcontext

import pytest
import torch

from cutlass_backend.errors import CutlassBackendWarning
from cutlass_backend.jit import background
from cutlass_backend.runtime import validation
from cutlass_backend.spec import Problem
from tests.validation.conftest import CPU, PROBLEM, validated


@pytest.fixture
def ahead(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def start(kernels, free=2**30, alone=nullcontext):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 2**30))
        validation.validate_ahead(kernels, PROBLEM, CPU, alone)
        background.in_turn((done := threading.Event()).set)
        return done

    return start


def test_kernels_that_passed_ahead_do_not_run_again(machine, ahead):
    kernels = machine.kernels(None, None)
    assert ahead(kernels).wait(60)
    assert {name for _, name in machine.launches()} == {kernel.name for kernel in kernels}
    assert validated(kernels) == kernels
    assert not machine.launches()


@pytest.mark.parametrize("fault", ["wrong", "build"])
def test_a_failure_is_reported_by_the_call_that_needs_the_kernel(machine, ahead, fault):
    faulty, good = machine.kernels(fault, None)
    assert ahead([faulty, good]).wait(60)
    with pytest.warns(CutlassBackendWarning, match=f"{faulty.name} was dropped"):
        assert validated([faulty, good]) == [good]


def test_a_kernel_that_failed_ahead_gets_no_second_try(machine, ahead):
    faulty, good = machine.kernels("wrong", None)
    assert ahead([faulty, good]).wait(60)
    assert {name for _, name in machine.launches()} == {faulty.name, good.name}
    assert ahead([faulty]).wait(60)
    with pytest.warns(CutlassBackendWarning, match=f"{faulty.name} was dropped: .*wrong"):
        assert validated([faulty, good]) == [good]
    assert not machine.launches()
    assert validation.not_rejected([faulty, good], CPU) == [good]


def test_nothing_runs_ahead_on_a_gpu_that_is_filling_up_or_being_timed(machine, ahead):
    kernels = machine.kernels(None)
    assert ahead(kernels, free=2**27).wait(60)
    with (timing := threading.Lock()):
        assert not (done := ahead(kernels, alone=lambda: timing)).wait(1)
        assert not machine.launches()
    assert done.wait(60)
    assert machine.launches()


def test_an_output_of_several_transfers_is_checked_whole(machine):
    good, *faulty = machine.kernels(None, "gap", "overrun")
    with pytest.warns(CutlassBackendWarning) as caught:
        assert validated([good, *faulty], Problem(4201, 4104, 8)) == [good]
    assert ["never written" in str(caught[0].message), "outside the output" in str(caught[1].message)] == [True] * 2
