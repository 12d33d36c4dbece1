"""One worker process for each GPU. standalone/runner/worker.cpp has the other end, and the protocol."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError, LaunchError
from cutlass_backend.jit import command
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.standalone import manifest, runner
from cutlass_backend.standalone.case import seeded_tensors

_IDLE_SECONDS = 20  # it then ends, to give the job back the memory of its context
_GRACE_SECONDS = 120  # for what is not the kernel: a context, a reference, or compiling PTX
_TEARDOWN_SECONDS = 10
_REST_SECONDS = 60  # after it has failed to start
_SLOWEST_FLOPS = 1e12
_SLOWEST_BYTES_PER_SECOND = 5e7
_ATTEMPTS = 3
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class UnavailableError(CutlassBackendError):
    """No worker can try kernels on this problem, through no fault of theirs."""


class FaultError(CutlassBackendError):
    """A kernel faulted, stalled or was wrong."""


class _EndedError(Exception):
    """The process went away without an answer."""

    def __init__(self, status: int, last_words: str) -> None:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        super().__init__(f"{cause}: {last_words}" if last_words else cause)
        self.has_crashed = -status in _CRASHES


class _Process:
    def __init__(self, program: Path, device: int) -> None:
        # Blocking launches would hide a stall from the worker, and Ctrl-C is not for it to hear.
        variables = {name: value for name, value in os.environ.items() if name != "CUDA_LAUNCH_BLOCKING"}
        line = [str(program), str(device), str(_IDLE_SECONDS)]
        with command.starting:
            self._socket, theirs = socket.socketpair()
            with theirs:
                end = theirs.fileno()
                self._child = subprocess.Popen(
                    line, stdin=end, stdout=end, stderr=end, env=variables, start_new_session=True
                )
        self._lines = self._socket.makefile(errors="replace")
        threading.Thread(target=self._child.wait, daemon=True).start()  # so that an idle exit leaves no zombie

    def ask(self, request: bytes, seconds: float) -> tuple[str, str]:
        """The reply's word and text. Raises _EndedError or TimeoutError."""
        self._socket.settimeout(seconds)
        last_words = ""
        with suppress(ConnectionError):
            if request:
                self._socket.sendall(request + b"\0", socket.MSG_NOSIGNAL)
            for line in self._lines:
                if line.startswith("@ "):
                    word, _, text = line[2:].rstrip("\n").partition(" ")
                    return word, text
                last_words = line.strip() or last_words
        raise _EndedError(self._child.wait(), last_words)

    def stop(self) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):  # until then, a kernel that hangs would slow a race
            self._child.wait(_TEARDOWN_SECONDS)
        self._lines.close()
        self._socket.close()


class Worker:
    """Its process starts when it is needed, and is replaced after a fault."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._obstacle, self._resting_until = "", 0.0
        self._problem, self._seconds, self._has_problem = b"", 0.0, False

    @contextmanager
    def on(self, spec: GemmSpec, problem: Problem) -> Iterator[None]:
        """Reserves it for `examine`. The operands leave the GPU afterwards. Raises UnavailableError."""
        tensors = seeded_tensors(spec, problem)
        size = sum(tensor.role.bytes * (1 + tensor.role.is_written) for tensor in tensors)
        if size > command.available_bytes() / 2:
            raise UnavailableError(f"this host has too little free memory for a copy of the operands of {problem}")
        stall_seconds = settings.stall_seconds() + int(2 * prod(problem) / _SLOWEST_FLOPS)
        described = {**manifest.describe_problem(problem, tensors), "kernel": {"spec": spec.to_json()}}
        with self._lock:
            self._problem = b"problem " + json.dumps({**described, "stall_seconds": stall_seconds}).encode()
            self._seconds = stall_seconds + _GRACE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
            try:
                yield
            finally:
                if self._has_problem:
                    self._has_problem = False
                    with suppress(_EndedError, TimeoutError, UnavailableError):
                        self._ask(b"release")

    def start(self) -> None:
        """Gets ready while the kernels are being built. Raises UnavailableError."""
        for _ in range(_ATTEMPTS):
            try:
                return self._get_ready()
            except _EndedError as end:  # it was idle, or something killed it
                cause = str(end)
            except TimeoutError:
                raise self._give_up("the worker process does not answer") from None
        raise self._give_up(f"the worker process keeps ending ({cause})")

    def examine(self, library: Path) -> None:
        """Raises FaultError, UnavailableError, or LaunchError if there is nothing to hold against the kernel."""
        for _ in range(_ATTEMPTS):
            self.start()
            try:
                word, text = self._ask(b"kernel " + os.fsencode(library))
            except TimeoutError:
                raise LaunchError(f"the worker process was silent for {self._seconds:.0f} s while trying it") from None
            except _EndedError as end:
                if end.has_crashed:
                    raise FaultError(f"it crashed the worker process ({end})") from None
                continue
            if word == "ok":
                return
            raise FaultError(text) if word == "failed" else LaunchError(text)
        raise LaunchError("the worker process ended each time that it tried it")

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process, self._has_problem = None, False

    def _get_ready(self) -> None:
        if not self._process:
            if time.monotonic() < self._resting_until:
                raise UnavailableError(self._obstacle)
            try:
                self._process = _Process(runner.build_worker(), self._device)
                log.info(f"started a worker process on GPU {self._device}, {self._ask(b'')[1]}")
            except TimeoutError:
                raise
            except (CutlassBackendError, OSError) as error:
                raise self._give_up(f"the worker process cannot start: {error}") from None
        if not self._has_problem:
            self._ask(self._problem)
            self._has_problem = True

    def _ask(self, request: bytes) -> tuple[str, str]:
        assert self._process
        word = None
        try:
            word, text = self._process.ask(request, self._seconds)
        finally:
            if word not in ("ok", "refused"):  # or an interrupt, after which replies would be out of step
                self.stop()
        if word == "unable":
            raise UnavailableError(text)
        return word, text

    def _give_up(self, obstacle: str) -> UnavailableError:
        self._obstacle, self._resting_until = obstacle, time.monotonic() + _REST_SECONDS
        return UnavailableError(obstacle)


_workers: dict[int, Worker] = {}
os.register_at_fork(after_in_child=_workers.clear)


def of(device: int) -> Worker:
    return _workers.setdefault(device, Worker(device))


def start_build() -> None:
    """It takes longer than a kernel's, so a compile starts it as early as it can. `start` reports any failure."""

    def build() -> None:
        with suppress(CutlassBackendError):
            runner.build_worker()

    if settings.worker():
        threading.Thread(target=build, name="cutlass_backend_worker").start()
