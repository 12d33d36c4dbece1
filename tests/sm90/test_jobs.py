"""Ranks, processes and threads that share one GPU and one empty cache."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cutlass_backend import settings
from cutlass_backend.jit import locate
from tests.gpu import jobs

pytestmark = pytest.mark.usefixtures("empty_cache", "fresh_inductor")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
ON_LOOPBACK = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SECONDS = 300


class Child:
    def __init__(self, job, log, launcher=()):
        self._log = log
        with log.open("w") as file:
            command = [sys.executable, *launcher, "-m", jobs.__name__, job]
            self.process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    def wait_until_ready(self):
        deadline = time.monotonic() + SECONDS
        while jobs.READY not in self._log.read_text().splitlines():
            assert self.process.poll() is None and time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.05)

    def assert_succeeds(self):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(SECONDS)
        assert self.process.poll() == 0, self._log.read_text()

    def end(self):
        """With whatever it started. Torchrun must be asked first, since its ranks are in groups of their own."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


@pytest.fixture
def start(tmp_path):
    children = []

    def start_child(job, name="job", launcher=()):
        children.append(child := Child(job, tmp_path / f"{name}.log", launcher))
        return child

    yield start_child
    for child in children:
        child.end()


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts how often each kernel reaches the C compiler, whose source starts with the kernel's name."""
    log, compiler = tmp_path / "builds", tmp_path / "counting-cc"
    note = f'case " $* " in *" launcher.c "*) grep -m1 "Host side" launcher.c >> {shlex.quote(str(log))};; esac'
    compiler.write_text(f'#!/bin/sh\n{note}\nexec {shlex.join(locate.c_compiler())} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv(settings.c_compiler.variable, str(compiler))
    return lambda: Counter(log.read_text().splitlines())


def test_ranks_build_each_kernel_once_and_ddp_training_matches_eager(start, builds, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    start("ranks", launcher=[*TORCHRUN, *ON_LOOPBACK]).assert_succeeds()
    assert set(builds().values()) == {1}


def test_eight_processes_that_are_killed_at_random_and_restarted_all_end_right(start):
    def live(seed):
        """Only the process itself is killed, so its compilers and its worker are left behind."""
        chance, kills = random.Random(seed), 0
        for life in range(seed % 3):
            child = start("layers", f"{seed}-{life}")
            child.wait_until_ready()
            time.sleep(chance.uniform(0, 6))
            child.process.kill()
            if child.process.wait() == -signal.SIGKILL:
                kills += 1
            else:
                child.assert_succeeds()
        start("layers", seed).assert_succeeds()
        return kills

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(live, range(1, 9))) >= 2


def test_threads_compile_and_run_at_once_on_their_own_streams(start, builds):
    start("threads").assert_succeeds()
    assert set(builds().values()) == {1}


def test_a_data_loader_forks_during_and_after_tuning(start):
    start("forks").assert_succeeds()
