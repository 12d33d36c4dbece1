"""Drives the validation worker: one process per GPU, in which a new kernel can crash or hang without harm.

standalone/runner/worker.cpp is that process, and describes the protocol.
"""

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
from cutlass_backend.jit import background, command
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.standalone import manifest, runner
from cutlass_backend.standalone.manifest import seeded_tensors

_IDLE_SECONDS = 20  # an idle worker then exits, which frees the GPU memory of its CUDA context
_GRACE_SECONDS = 120  # for creating a context, computing the reference and compiling PTX
_TEARDOWN_SECONDS = 10
_RETRY_SECONDS = 60  # how long to wait after the worker has failed to start
_SLOWEST_FLOPS = 1e12
_SLOWEST_BYTES_PER_SECOND = 5e7
_ATTEMPTS = 3
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class UnavailableError(CutlassBackendError):
    """The worker cannot validate kernels on this problem, for a reason that is not the kernels' fault."""


class FaultError(CutlassBackendError):
    """A kernel faulted, stalled or was wrong."""


class _EndedError(Exception):
    """The worker process exited without a reply."""

    def __init__(self, status: int, last_line: str) -> None:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        super().__init__(f"{cause}: {last_line}" if last_line else cause)
        self.has_crashed = -status in _CRASHES


class _Process:
    def __init__(self, program: Path, device: int) -> None:
        # Blocking launches would hide a stall from the worker. A session of its own keeps Ctrl-C from reaching it.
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
        """Sends a request, and returns the reply's word and text. Raises _EndedError or TimeoutError."""
        self._socket.settimeout(seconds)
        last_line = ""
        with suppress(ConnectionError):
            if request:
                self._socket.sendall(request + b"\0", socket.MSG_NOSIGNAL)
            for line in self._lines:
                if line.startswith("@ "):
                    word, _, text = line[2:].rstrip("\n").partition(" ")
                    return word, text
                last_line = line.strip() or last_line
        raise _EndedError(self._child.wait(), last_line)

    def stop(self) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):  # until it exits, a hung kernel would distort autotuning
            self._child.wait(_TEARDOWN_SECONDS)
        self._lines.close()
        self._socket.close()


class Worker:
    """The worker of one GPU. Its process starts on demand, and is replaced after a fault."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._reason, self._retry_at = "", 0.0
        self._problem, self._seconds, self._has_problem = b"", float(_GRACE_SECONDS), False

    @contextmanager
    def reserved_for(self, spec: GemmSpec, problem: Problem) -> Iterator[None]:
        """Reserves the worker for `validate`, and frees the operands afterwards. Raises UnavailableError."""
        tensors = seeded_tensors(spec, problem)
        size = sum(tensor.role.bytes * (1 + tensor.role.is_written) for tensor in tensors)
        if size > command.available_bytes() / 2:
            raise UnavailableError(f"this host has too little free memory for a copy of the operands of {problem}")
        flops = 2 * prod(problem[:3] if spec.has_offsets else problem)
        stall_seconds = settings.stall_seconds() + int(flops / _SLOWEST_FLOPS)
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
        """Starts the process and sets up the problem, which can overlap with builds. Raises UnavailableError."""
        for _ in range(_ATTEMPTS):
            try:
                return self._get_ready()
            except _EndedError as end:  # it was idle, or something killed it
                cause = str(end)
            except TimeoutError:
                raise self._give_up("the worker process does not answer") from None
        raise self._give_up(f"the worker process keeps ending ({cause})")

    def start_early(self) -> None:
        """Starts the process before any problem is known, unless it is in use. `start` reports any failure."""
        if self._lock.acquire(blocking=False):
            try:
                if not self._process:
                    with suppress(_EndedError):
                        self._start_process()
            finally:
                self._lock.release()

    def validate(self, library: Path) -> None:
        """Runs a kernel. Raises FaultError if it is to blame, and otherwise UnavailableError or LaunchError."""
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
            if time.monotonic() < self._retry_at:
                raise UnavailableError(self._reason)
            try:
                self._start_process()
            except TimeoutError:
                raise
            except (CutlassBackendError, OSError) as error:
                raise self._give_up(f"the worker process cannot start: {error}") from None
        if not self._has_problem:
            self._ask(self._problem)
            self._has_problem = True

    def _start_process(self) -> None:
        self._process = _Process(runner.build_worker(), self._device)
        log.info(f"started a worker process on GPU {self._device}, {self._ask(b'')[1]}")

    def _ask(self, request: bytes) -> tuple[str, str]:
        assert self._process
        word = None
        try:
            word, text = self._process.ask(request, self._seconds)
        finally:
            if word not in ("ok", "refused"):  # includes Ctrl-C, after which replies would be out of step
                self.stop()
        if word == "unable":
            raise UnavailableError(text)
        return word, text

    def _give_up(self, reason: str) -> UnavailableError:
        self._reason, self._retry_at = reason, time.monotonic() + _RETRY_SECONDS
        return UnavailableError(reason)


_workers: dict[int, Worker] = {}
os.register_at_fork(after_in_child=_workers.clear)


def of(device: int) -> Worker:
    return _workers.setdefault(device, Worker(device))


def start_build(device: int | None = None) -> None:
    """Builds the worker in the background, and then starts it on that GPU. It never waits or raises.

    It does nothing if the cache has the worker, since the process may then have nothing to validate.
    """

    def prepare() -> None:
        if settings.worker() and not runner.has_worker():
            runner.build_worker()
            if device is not None:
                of(device).start_early()

    background.once((Worker, device), prepare)
