"""What the user is told during a wait, and what a program that ends does not wait for."""

import subprocess
import sys
import time

import pytest

from cutlass_backend import log


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(log, "_PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(log, "_wait", log._Wait())
    return lambda: [record.message.partition(". ")[0] for record in caplog.records]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_a_long_wait_gets_one_line_while_it_lasts(said):
    with log.waiting("building"), log.waiting("a part of that"):
        wait_until(said)
        assert said() == ["cutlass_backend: building"]
    with log.waiting("tuning"):
        time.sleep(0.4)
    assert len(said()) == 1


def test_short_waits_add_up_until_a_pause(said, monkeypatch):
    monkeypatch.setattr(log, "_PATIENCE_SECONDS", 60)
    with log.waiting("first"):
        pass
    assert not said()
    log._wait.seconds += 60
    with log.waiting("second"):
        wait_until(said)
    monkeypatch.setattr(log, "_PAUSE_SECONDS", 0)
    with log.waiting("after a pause"):
        assert (log._wait.seconds, log._wait.is_explained) == (0, False)
    assert said() == ["cutlass_backend: second"]


def test_a_caller_that_shows_progress_gets_no_line(said):
    with log.waiting(None), log.waiting("building"):
        time.sleep(0.4)
    assert not said()


def test_a_program_ends_without_the_builds_that_have_not_started():
    program = """
import os, time, cutlass_backend as cb
from cutlass_backend.kernels import registry
os.environ["CUTLASS_BACKEND_BUILD_JOBS"] = "1"
registry.build = lambda kernel: (print("built"), time.sleep(1))
registry.start_builds(cb.candidates(cb.GemmSpec("bf16"), 256, 256, 256))
"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert out.count("built") < 8
