"""Runs NVRTC: in a compile server that has parsed the source's headers already, or else in a process of its own.

A source's *preamble* is what precedes its `#pragma nv_hdrstop`. This process has a server for each preamble and set of
flags. The server precompiles the preamble during its first build, or ahead of any, and forks for each later one.
It only saves time: a build that fails there, for whatever reason, is repeated in a process of its own, which reports
any error. `nvrtc_worker.py` is the program for both, and describes the protocol.
"""

import atexit
import marshal
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from cutlass_backend import log
from cutlass_backend.jit import cache, command, locate

SOURCE, CUBIN, PTX = "kernel.cu", "kernel.cubin", "kernel.ptx"
IDLE_SECONDS = 60.0
_HEADER_STOP = "#pragma nv_hdrstop"
_FIRST_WITH_HEADERS = (12, 8)  # precompiled ones
_WORKER = str(Path(__file__).with_name("nvrtc_worker.py"))
_VARIABLES = ("NV", "LIBNVVM_", "EDG_", "LLVM_", "LD_")  # the prefixes of those that NVRTC and the loader read
_MAX_FAILED_SERVERS = 3  # for one preamble, after which its builds do without
_ROOM_BYTES = 2**30  # a header takes up to 370 MB, and must not fill the temporary directory for the C compiler
# A build that comes this soon after a server's first would end later by waiting for the header than without it.
_HEAD_START_SECONDS = 0.5


def compile_in(directory: Path, flags: Sequence[str]) -> None:
    """Builds the directory's SOURCE into CUBIN and PTX. Raises BuildError, ToolchainError, CacheError or OSError."""
    flags = [*flags, *locate.include_flags()]
    line = [sys.executable, "-S", _WORKER, str(locate.nvrtc()), SOURCE, CUBIN, *flags]
    text = (directory / SOURCE).read_bytes()
    server = _server_for(text.decode(), flags)
    if server and (reply := server.build(text)):
        output, cubin, ptx = reply
        command.record(line, os.fsdecode(output), directory)
        (directory / CUBIN).write_bytes(cubin)
        (directory / PTX).write_bytes(ptx)
        return
    command.run(line, directory)
    if server:  # since the source is not to blame
        log.info("a build failed in the compile server, and was repeated without it")
        server.retire()


def precompile(source: str, flags: Sequence[str]) -> None:
    """Starts a server for the source's preamble unless it has one, and waits for the header. Raises ToolchainError."""
    if server := _server_for(source, [*flags, *locate.include_flags()], only_if_new=True):
        server.build(f"{preamble_of(source)}{_HEADER_STOP}\nstruct Anything;\n".encode())


def preamble_of(source: str) -> str:
    """Without its comments, which may name the kernel. It is empty if the source has none."""
    preamble, stop, _ = source.partition(_HEADER_STOP)
    return re.sub(r"(?m)^//.*", "", preamble) if stop else ""


class _Server:
    """Our end of a compile server. Sockets are made and closed under `command.starting`, which holds off forks."""

    def __init__(self, key: str, flags: Sequence[str]) -> None:
        """Raises OSError."""
        disk = shutil.disk_usage(temporary := tempfile.gettempdir())
        if disk.total and disk.free < _ROOM_BYTES:  # some file systems do not give their size
            raise OSError(f"{temporary} has less than {_ROOM_BYTES >> 30} GiB free")
        self.key, self.started = key, time.monotonic()
        self.has_header = self.is_retired = False
        self._control, theirs = _socket_pair()
        with theirs, ExitStack() as undo:
            undo.enter_context(self._control)
            self._scratch = os.path.abspath(tempfile.mkdtemp(prefix="cutlass_backend-nvrtc-"))
            undo.callback(os.rmdir, self._scratch)
            self._process = subprocess.Popen(
                [sys.executable, "-S", _WORKER, "--serve", str(IDLE_SECONDS), str(locate.nvrtc()), SOURCE, *flags],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=self._scratch,
                env=os.environ | {"TMPDIR": "."},  # NVRTC's temporary files have names that anyone could guess
                start_new_session=True,  # away from the terminal and its signals
            )
            undo.pop_all()
        with suppress(RuntimeError):  # Python is exiting, and `stop` will follow
            threading.Thread(target=self._wait, name="cutlass_backend_server", daemon=True).start()

    def build(self, text: bytes) -> tuple[bytes, bytes, bytes] | None:
        """The log, the cubin and the PTX, or None if the build or the server failed."""
        with suppress(OSError, EOFError), self._connect() as connection, connection.makefile("rb") as reply:
            connection.sendall(marshal.dumps(text), socket.MSG_NOSIGNAL)
            output, cubin, ptx = marshal.load(reply)
            self.has_header = True
            return output, cubin, ptx
        return None

    def retire(self) -> None:
        """Counts the server as failed, and lets it end once its builds have."""
        with command.starting:
            _failures[self.key] += not self.is_retired
            self.is_retired = True
            self._control.close()

    def stop(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._wait()

    def disown(self) -> None:
        """Leaves the server to the process from which this one was forked."""
        self._control.close()
        self._process.returncode = 0  # or Python warns that it is still running

    def _connect(self) -> socket.socket:
        with command.starting, ExitStack() as undo:
            ours, theirs = _socket_pair()
            undo.enter_context(ours)
            with theirs:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno())
                self._control.sendmsg([b"+"], [rights], socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            undo.pop_all()
        return ours

    def _wait(self) -> None:
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)  # a server that was killed could not
        with command.starting:
            self._control.close()
            _servers.discard(self)


_servers: set[_Server] = set()
_failures: Counter[str] = Counter()


def _server_for(source: str, flags: Sequence[str], only_if_new: bool = False) -> _Server | None:
    """The server that should build this source, if any. It is started if need be."""
    if (
        not (preamble := preamble_of(source))
        or tuple(map(int, locate.nvrtc_version().split("."))) < _FIRST_WITH_HEADERS
    ):
        return None
    try:
        key = _key(preamble, flags)
        with command.starting:
            if server := next((x for x in _servers if x.key == key and not x.is_retired), None):
                is_sooner = server.has_header or time.monotonic() - server.started > _HEAD_START_SECONDS
                return server if is_sooner and not only_if_new else None
            if _failures[key] < _MAX_FAILED_SERVERS:
                _servers.add(server := _Server(key, flags))
            return server
    except OSError as error:
        log.info(f"building without a compile server, which cannot start: {error}")
        return None


def _key(preamble: str, flags: Sequence[str]) -> str:
    """What a server depends on. Like a cache key, it takes the headers to be fixed for the life of this process."""
    variables = {name: value for name, value in os.environ.copy().items() if name.startswith(_VARIABLES)}
    return cache.digest(preamble, flags, variables)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever the program's default timeout
    return pair


@atexit.register
def stop_servers() -> None:
    with command.starting:
        servers = list(_servers)
    for server in servers:
        server.stop()


def _disown_servers() -> None:
    while _servers:
        _servers.pop().disown()


os.register_at_fork(after_in_child=_disown_servers)
