"""A program that runs NVRTC, which does not scale across threads, so that each build is a process.

    nvrtc_worker.py LIBRARY SOURCE CUBIN [FLAG...]             builds once; the PTX goes beside the cubin
    nvrtc_worker.py --serve SECONDS LIBRARY SOURCE [FLAG...]   is a compile server, until it has been idle that long

A server's standard input is a socket, over which it gets one more socket for each build. On that it reads the source's
text, and answers with the log, the cubin and the PTX, all in `marshal`'s format. If the build fails, it just hangs up.
It uses the standard library alone, since importing CUDA's Python bindings would slow every start.
"""

import ctypes
import glob
import marshal
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

_HEAP_BYTES = 2**30  # address space for a precompiled header; the largest of ours needs about 370 MB
_HEADER = "header.pch"
# Instantiating early would reorder variables in the cubin, which is otherwise the same with the header as without.
_HEADER_FLAGS = ("--instantiate-templates-in-pch=false",)


class Nvrtc:
    def __init__(self, library: str) -> None:
        for builtins in glob.glob(os.path.join(glob.escape(os.path.dirname(library)), "libnvrtc-builtins.so.*")):
            ctypes.CDLL(builtins)  # some wheels of NVRTC cannot find their own
        self.api = ctypes.CDLL(library)
        self.api.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.api.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        # NVRTC's own cache starts the driver, which makes a fork unsafe, and a hit in it leaves ptxas out of the log.
        self.flags = ["-no-cache"] if (major.value, minor.value) >= (12, 9) else []

    def check(self, status: int) -> None:
        if status:
            sys.exit(f"error: {self.api.nvrtcGetErrorString(status).decode()}")


class Program:
    """One compilation. Asking for the products of one that failed ends the process."""

    def __init__(self, nvrtc: Nvrtc, name: str, text: bytes, flags: Sequence[str]) -> None:
        self._nvrtc, self._handle = nvrtc, ctypes.c_void_p()
        words = [os.fsencode(flag) for flag in (*flags, *nvrtc.flags)]
        nvrtc.check(nvrtc.api.nvrtcCreateProgram(ctypes.byref(self._handle), text, os.fsencode(name), 0, None, None))
        self._status = nvrtc.api.nvrtcCompileProgram(self._handle, len(words), (ctypes.c_char_p * len(words))(*words))

    def log(self) -> bytes:
        return self._fetch("ProgramLog").rstrip(b"\0")

    def products(self) -> tuple[bytes, bytes]:
        """The cubin and the PTX."""
        self._nvrtc.check(self._status)
        return self._fetch("CUBIN"), self._fetch("PTX").rstrip(b"\0")

    def made_header(self) -> bool:
        return not self._nvrtc.api.nvrtcGetPCHCreateStatus(self._handle)

    def _fetch(self, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._nvrtc.check(self._nvrtc.api[f"nvrtcGet{what}Size"](self._handle, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        self._nvrtc.check(self._nvrtc.api[f"nvrtcGet{what}"](self._handle, buffer))
        return buffer.raw


def build_once(library: str, source: str, cubin: str, *flags: str) -> None:
    with open(source, "rb") as file:
        program = Program(Nvrtc(library), source, file.read(), flags)
    sys.stdout.buffer.write(program.log())
    for path, content in zip((cubin, f"{os.path.splitext(cubin)[0]}.ptx"), program.products(), strict=True):
        with open(path, "wb") as product:
            product.write(content)


def serve(seconds: str, library: str, source: str, *flags: str) -> None:
    """The current directory is for scratch files, and is removed at the end."""
    scratch, control, idle = os.getcwd(), socket.socket(fileno=0), float(seconds)

    def accept() -> socket.socket | None:
        """The next build's socket, or None if the client has gone or has nothing to build."""
        if not select.select([control], [], [], idle)[0]:
            return None
        return next((socket.socket(fileno=file) for file in socket.recv_fds(control, 1, 1)[1]), None)

    def answer(connection: socket.socket, header_flag: str) -> Program:
        with connection, connection.makefile("rb") as request:
            program = Program(nvrtc, source, marshal.load(request), [*flags, *_HEADER_FLAGS, header_flag])
            reply = marshal.dumps((program.log(), *program.products()))
            connection.settimeout(max(idle, 60))  # the client may be stopped
            connection.sendall(reply)
            return program

    signal.signal(signal.SIGCHLD, lambda *_: _reap(os.WNOHANG))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        nvrtc = Nvrtc(library)
        nvrtc.check(nvrtc.api.nvrtcSetPCHHeapSize(ctypes.c_size_t(_HEAP_BYTES)))
        # The header holds addresses in this process, so only this process and its forks can use it.
        if (first := accept()) and answer(first, f"--create-pch={_HEADER}").made_header():
            header = os.open(_HEADER, os.O_RDONLY)
            os.unlink(_HEADER)  # so that no kill can leave it behind
            while connection := accept():
                if not os.fork():
                    try:
                        control.close()  # or the client would not notice the server's death
                        answer(connection, f"--use-pch=/proc/self/fd/{header}")
                    finally:
                        os._exit(0)
                connection.close()
    finally:
        control.close()
        _reap(0)
        shutil.rmtree(scratch, ignore_errors=True)


def _reap(options: int) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(*sys.argv[2:])
    else:
        build_once(*sys.argv[1:])
