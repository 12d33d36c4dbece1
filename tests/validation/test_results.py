"""Stored validation results, the kernels that users deny, and what a cached plan may run."""

import json
import os
import subprocess
import sys

import pytest
import torch

import cutlass_backend as cb
from cutlass_backend import settings
from cutlass_backend.errors import CacheError, CutlassBackendWarning, SettingError, UnsupportedError
from cutlass_backend.jit import cache, locate
from cutlass_backend.kernels import Plan, Range
from cutlass_backend.runtime import dispatch, validation
from cutlass_backend.runtime.operands import RandomOperands, empty_output
from tests.validation.conftest import CPU, PROBLEM, SPEC, validated

pytestmark = pytest.mark.filterwarnings("error::cutlass_backend.CutlassBackendWarning")


def assert_right(run, problem=PROBLEM):
    a, b, bias = RandomOperands(SPEC, CPU)(problem)
    run(a, b, bias, out=(out := empty_output(SPEC, problem, CPU)))
    torch.testing.assert_close(out, torch.addmm(bias, a, b), rtol=0.02, atol=0.05)


def test_a_pass_holds_for_one_size_gpu_driver_and_library(machine, monkeypatch):
    (kernel,) = machine.kernels(None)

    def is_tried(problem=PROBLEM):
        assert validated([kernel], problem) == [kernel]
        return bool(machine.launches())

    assert [is_tried(), is_tried(), is_tried(PROBLEM._replace(m=1)), is_tried()] == [True, False, True, False]
    machine.gpu = "Another GPU"
    assert [is_tried(), is_tried()] == [True, False]
    monkeypatch.setattr(locate, "machine", lambda: locate.Machine(driver="999.1"))
    assert [is_tried(), is_tried()] == [True, False]
    machine.kernels("chatter")
    for library in settings.cache_dir().glob("kernels/*/kernel.so"):
        library.unlink()
    assert [is_tried(), is_tried()] == [True, False]


def test_a_failure_at_one_size_holds_at_all_until_the_driver_changes(machine, monkeypatch):
    kernels = faulty, good = machine.kernels("wrong when tall", None)
    assert validated(kernels) == kernels
    with pytest.warns(CutlassBackendWarning, match="at 200x40x24"):
        assert validated(kernels, PROBLEM._replace(m=200)) == [good]
    machine.launches()
    assert validated(kernels) == validation.not_rejected(kernels, CPU) == [good]
    assert validation.not_rejected([faulty], CPU) == [faulty]
    assert not validation.may_run(faulty, PROBLEM, CPU)
    assert not machine.launches()
    monkeypatch.setattr(locate, "machine", lambda: locate.Machine(driver="999.1"))
    assert validated(kernels) == kernels


def test_a_version_1_result_is_read_and_a_damaged_one_says_nothing(machine):
    (kernel,) = machine.kernels(None)
    validated([kernel])
    (path,) = settings.cache_dir().glob("verdicts/*.json")
    written = json.loads(path.read_text())
    assert written.items() >= {"version": 1, "kernel": kernel.name, "gpu": "Fake GPU", "passed": ["70x40x24"]}.items()
    for damage in ("", "[]", '{"version": 1}', '{"version": 1, "passed": 3, "failure": null}', "[" * 10**5):
        path.write_text(damage)
        machine.launches()
        assert validated([kernel]) == [kernel]
        assert machine.launches()
    path.write_text('{"version": 1, "passed": [], "failure": {"problem": "1x2x3", "cause": "it hung", "repro": null}}')
    with pytest.warns(CutlassBackendWarning, match="was dropped: at 1x2x3, it hung$"):
        assert validated([kernel]) == []


def test_a_cache_that_cannot_store_results_leaves_them_in_the_process(machine, monkeypatch):
    def refuse(*_):
        raise CacheError("read-only")

    kernels = machine.kernels("wrong", None)
    monkeypatch.setattr(cache, "update_file", refuse)
    monkeypatch.setattr(cache, "section", refuse)
    with pytest.warns(CutlassBackendWarning, match="values are wrong"):
        assert validated(kernels) == kernels[1:]
    machine.launches()
    assert validated(kernels) == kernels[1:]
    assert not machine.launches()


def test_a_repro_goes_where_the_setting_says(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_DIR", str(tmp_path / "bugs"))
    (kernel,) = machine.kernels("wrong")
    with pytest.warns(CutlassBackendWarning, match=f"bugs/{kernel.name}-70x40x24/repro reproduces it"):
        assert validated([kernel]) == []


def test_a_plan_from_elsewhere_is_tried_in_the_worker_before_it_runs(machine):
    small, wrong, large = machine.kernels(None, "overrun", None)
    plan = Plan(SPEC, (Range(8, small), Range(32, wrong), Range(128, large))).dumps()
    with pytest.warns(CutlassBackendWarning, match=f"{wrong.name} was dropped: at 32x40x24"):
        assert_right(dispatch.bind(plan))
    *tried, last = machine.launches()
    assert {name for pid, name in tried if pid != os.getpid()} == {small.name, wrong.name, large.name}
    assert last == (os.getpid(), large.name)

    for m in (3, 20):
        assert_right(dispatch.bind(plan), PROBLEM._replace(m=m))
    assert machine.launches() == [(os.getpid(), small.name)]


@pytest.mark.parametrize("empty", ["m", "n", "k"])
def test_an_empty_first_call_costs_a_plan_nothing(machine, empty):
    (kernel,) = machine.kernels(None)
    run = dispatch.bind(Plan.single(kernel).dumps())
    assert_right(run, PROBLEM._replace(**{empty: 0}))
    machine.launches()
    assert_right(run)
    assert machine.ran_here() == {kernel.name}


def test_a_denied_kernel_does_not_run_even_from_a_cached_plan(machine, monkeypatch):
    (kernel,) = machine.kernels(None)
    validated([kernel])
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", kernel.name)
    with pytest.warns(CutlassBackendWarning, match="was dropped, as CUTLASS_BACKEND_DENY asks"):
        assert_right(dispatch.bind(Plan.single(kernel).dumps()))
    assert not machine.ran_here()


def test_the_next_best_take_the_places_of_denied_kernels(monkeypatch):
    def names():
        return [kernel.name for kernel in cb.candidates(SPEC, 16, 4096, 4096, family="lean")]

    usual = names()
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", f" {usual[0].upper()},\n{usual[2]} ")
    assert names()[:3] == [usual[1], *usual[3:5]]  # the wider search may find others for the later places
    assert not {usual[0], usual[2]} & set(names())
    assert len(names()) == len(usual)
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", "*_swap*")
    assert len([name for name in names() if "_swap" not in name]) == len(usual)
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", "*")
    with pytest.raises(UnsupportedError, match="CUTLASS_BACKEND_DENY denies its lean kernels"):
        names()
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", "pingpong")
    with pytest.raises(SettingError, match="'pingpong' is neither a kernel's name nor a pattern"):
        names()


def test_the_drivers_release_is_known_without_nvml(fakes):
    code = "from cutlass_backend.jit import locate; print(locate.machine().driver)"
    variables = {**os.environ, "LD_LIBRARY_PATH": str(fakes)}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split()[-1] == "580.1"
