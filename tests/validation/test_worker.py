"""A kernel's faults stay in the worker, and the worker's own are not held against a kernel."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from cutlass_backend import settings
from cutlass_backend.errors import CutlassBackendWarning
from cutlass_backend.jit import background, command
from cutlass_backend.runtime import validation
from cutlass_backend.spec import Problem
from cutlass_backend.spec.tensors import stores_in
from cutlass_backend.standalone import runner, worker
from cutlass_backend.standalone.manifest import Case
from tests.kernels import FEATURE_KERNELS
from tests.standalone.test_program import answer_rightly, each_spec_of, seeded_operands
from tests.supported import OP_KERNELS, fitted
from tests.validation.conftest import CPU, PROBLEM, validated

pytestmark = pytest.mark.filterwarnings("error::cutlass_backend.CutlassBackendWarning")

FAULTS = {  # what the warning says, and how the standalone program exits
    "wrong": (r"\d+ of 2560 checked values are wrong; the first is out\[0, \d+\]", 1),
    "gap": ("1 values were never written", 1),
    "overrun": ("2 bytes outside the output were written", 1),
    "operand": ("bytes outside the output were written", 1),
    "workspace": ("2 bytes outside the output were written", 1),
    "illegal address": (r"running the kernel: .* \(CUDA error 700\)", 3),
    "stall": ("the kernel is still running after 1 s", 3),
    "crash": (r"it crashed the worker process \(Segmentation fault", -signal.SIGSEGV),
}


def is_alive(pid, within=0):
    deadline = time.monotonic() + within
    while Path(f"/proc/{pid}").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_dropped_with_one_warning_and_a_repro(machine, fault):
    cause, status = FAULTS[fault]
    kernels = before, faulty, after = machine.kernels(None, fault, None)
    with pytest.warns(CutlassBackendWarning) as caught:
        assert validated(kernels) == validated(kernels, Problem(8, 16, 32)) == [before, after]
    (message,) = (str(warning.message) for warning in caught)
    found = re.search(f"{faulty.name} was dropped: at 70x40x24, .*{cause}.*\\. (.*) reproduces it", message)
    assert found, message
    assert not machine.ran_here()
    assert (
        subprocess.run([found[1], "--rounds=0", "--timeout=1"], capture_output=True, check=False).returncode == status
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("build", "it is broken"),
        ("refusal", "its own reason"),
        ("old driver", "its own reason"),
        ("ecc error", "CUDA error 214"),
    ],
)
def test_a_kernel_that_is_not_to_blame_is_dropped_but_no_failure_is_stored(machine, fault, cause):
    kernels = machine.kernels(fault, None)
    with pytest.warns(CutlassBackendWarning, match=f"was dropped: .*{cause}") as caught:
        assert validated(kernels) == kernels[1:]
    assert len(caught) == 1
    assert validation.not_rejected(kernels, CPU) == kernels


def test_a_launcher_that_hangs_on_the_host_is_dropped(machine, monkeypatch):
    monkeypatch.setattr(worker, "_GRACE_SECONDS", 2)
    kernels = machine.kernels("host stall", None)
    with pytest.warns(CutlassBackendWarning, match="was dropped: the worker process was silent for 3 s"):
        assert validated(kernels) == kernels[1:]
    assert not is_alive(machine.launches()[0][0])


def test_one_process_serves_every_problem_and_keeps_no_operands(machine, monkeypatch):
    monkeypatch.setenv("FAKE_MEMORY", str(6 << 20))  # room for one problem and one workspace
    kernels = machine.kernels(None, "chatter", None)
    for m in (1, 17, 300):
        assert validated(kernels, PROBLEM._replace(m=m)) == kernels
    (pid,) = {pid for pid, _ in machine.launches()}
    assert not re.search("libtorch|libpython", Path(f"/proc/{pid}/maps").read_text())


def test_a_worker_that_is_killed_is_replaced(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("KILL_TOKEN", str(token := tmp_path / "token"))
    token.touch()
    kernels = machine.kernels("killed", None)
    assert validated(kernels) == kernels
    _, second = dict.fromkeys(pid for pid, _ in machine.launches())
    os.kill(second, signal.SIGKILL)
    assert validated(kernels, PROBLEM._replace(m=3)) == kernels
    assert not machine.ran_here()


def test_an_idle_worker_ends_and_comes_back(machine, monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 1)
    kernels = machine.kernels(None)
    validated(kernels)
    assert not is_alive(machine.launches()[0][0], within=20)
    assert validated(kernels, PROBLEM._replace(m=3)) == kernels
    assert not machine.ran_here()


def test_on_a_nearly_full_gpu_the_worker_ends_at_once(machine, monkeypatch):
    monkeypatch.setenv("FAKE_FREE", "1000")
    kernels = machine.kernels(None)
    for m in (3, 4):
        assert validated(kernels, PROBLEM._replace(m=m)) == kernels
        assert not is_alive(machine.launches()[0][0], within=1)


def test_an_interrupt_leaves_no_reply_behind_for_the_next_kernel(machine):
    stuck, good = machine.kernels("host stall", None)
    validated([good])
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
    try:
        with pytest.raises(KeyboardInterrupt):
            validated([stuck])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert validated([good], PROBLEM._replace(m=3)) == [good]


def test_threads_share_the_worker(machine):
    kernels = machine.kernels(None, None)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda m: validated(kernels, PROBLEM._replace(m=m)), range(1, 13)))
    assert results == [kernels] * 12
    assert len({pid for pid, _ in machine.launches()}) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_worker_of_its_own(machine):
    kernels = machine.kernels(None)
    validated(kernels)
    with worker.of(0)._lock:
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os._exit(validated(kernels, PROBLEM._replace(m=3)) != kernels)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert validated(kernels, PROBLEM._replace(m=4)) == kernels
    first, childs, last = [pid for pid, _ in machine.launches()][::2]
    assert first == last != childs


def no_host_memory(monkeypatch):
    monkeypatch.setattr(command, "available_bytes", lambda: 1000)


def no_compiler(monkeypatch):
    for program in settings.cache_dir().glob("workers/*/worker"):
        program.unlink()
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", "absent++")


OBSTACLES = {
    "cuDevicePrimaryCtxRetain": lambda monkeypatch: monkeypatch.setenv("FAKE_CONTEXT_STATUS", "46"),
    "allocating": lambda monkeypatch: monkeypatch.setenv("FAKE_MEMORY", "1000"),
    "allocating 1572864": lambda monkeypatch: monkeypatch.setenv("FAKE_MEMORY", str(3 << 20)),  # only the workspace
    "this host has too little free memory": no_host_memory,
    r"C\+\+ compiler 'absent\+\+' was not found": no_compiler,
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_without_a_worker_kernels_are_checked_here_and_it_is_said_once(machine, monkeypatch, cause):
    OBSTACLES[cause](monkeypatch)
    kernels = good, wrong, overrunning = machine.kernels(None, "wrong", "overrun")
    with pytest.warns(CutlassBackendWarning) as caught:
        assert validated(kernels) == validated(kernels, PROBLEM._replace(m=3)) == [good]
    notice, first, second = (str(warning.message) for warning in caught)
    assert re.search(f"being checked in this process, .*{cause}", notice)
    assert f"{wrong.name} was dropped: at 70x40x24, it got" in first
    assert f"{overrunning.name} was dropped: at 70x40x24, 1 values outside the output" in second
    assert machine.ran_here() == {kernel.name for kernel in kernels}


def test_the_worker_can_be_switched_off(machine, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_WORKER", "0")
    kernels = machine.kernels(None)
    assert validated(kernels) == kernels
    assert {pid for pid, _ in machine.launches()} == {os.getpid()}


def test_with_no_room_for_any_check_a_kernel_runs_with_a_warning_and_no_result_is_stored(machine, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setenv("FAKE_MEMORY", "1000")
    monkeypatch.setattr(validation, "RandomOperands", full)
    kernels = machine.kernels(None)
    with pytest.warns(CutlassBackendWarning) as caught:
        assert validated(kernels) == kernels
    assert "run without a check, because the GPU has too little free memory" in str(caught[-1].message)
    assert not list(settings.cache_dir().glob("verdicts/*.json"))


@pytest.mark.slow
@each_spec_of(OP_KERNELS + FEATURE_KERNELS)
def test_the_worker_tells_right_from_wrong_for_every_op(fake_gpu, monkeypatch, kernel):
    problem = fitted(kernel.spec, Problem(150, 300, 72))
    fake_gpu.install(Case(kernel, problem))
    operands = seeded_operands(fake_gpu, kernel, problem)
    right = answer_rightly(fake_gpu, kernel, operands)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_gpu.fakes))
    monkeypatch.setenv("FAKE_ANSWER", str(fake_gpu.folder / "answer"))
    process = worker.Worker(0)
    with process.reserved_for(kernel.spec, problem):
        process.validate(fake_gpu.fakes / "kernel.so")
        right[(-1,) * right.dim()] = -30000
        fake_gpu.answer(right, operands, len(stores_in(kernel.spec, operands)))
        with pytest.raises(worker.FaultError, match=rf"^1 of .* out\[(\d+, )?{problem.m - 1}, {problem.n - 1}\]"):
            process.validate(fake_gpu.fakes / "kernel.so")


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_worker_that_had_to_be_built_is_started_ahead_of_its_first_problem(machine, monkeypatch, is_cached):
    monkeypatch.setattr(background, "_threads", {})
    if not is_cached:
        monkeypatch.setattr(runner, "has_worker", lambda: False)
    for _ in range(2):
        worker.start_build(0)
    (thread,) = background._threads.values()
    thread.join()
    early = worker.of(0)._process
    assert (early is None) == is_cached
    assert validated(kernels := machine.kernels(None)) == kernels
    assert is_cached or {pid for pid, _ in machine.launches()} == {early._child.pid}
