"""The compile server, over a tiny header, and the slots that limit a host's builds. None of this needs torch."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, count
from pathlib import Path

import pytest

from cutlass_backend.errors import BuildError
from cutlass_backend.jit import background, build, locate, nvrtc, slots

HAS_PCH = tuple(map(int, locate.nvrtc_version().split("."))) >= (12, 8)
needs_pch = pytest.mark.skipif(not HAS_PCH, reason="this NVRTC has no precompiled headers")
FLAGS = ("-arch=sm_90a",)
PARSED, FORKED, ALONE = "creating precompiled header", "using precompiled header", "alone"


class Builder:
    """Builds kernels that store the header's VALUE, and says how each was built."""

    def __init__(self, root):
        self.root, self.header, self.scratch = Path(root), Path(root, "value.h"), Path(root, "tmp")
        self._numbers = count()

    def __call__(self, body="", flags=FLAGS):
        number = next(self._numbers)
        (directory := self.root / f"{os.getpid()}-{number}").mkdir()
        (directory / nvrtc.SOURCE).write_text(
            f'// {number}\n#include "{self.header}"\n#pragma nv_hdrstop\n{body}\n'
            "__global__ void f(int* x) { *x = VALUE; }\n"
        )
        nvrtc.compile_in(directory, flags)
        self.cubin, self.ptx = (directory / nvrtc.CUBIN).read_bytes(), (directory / nvrtc.PTX).read_text()
        return next((x for x in (PARSED, FORKED) if x in (directory / "build.log").read_text()), ALONE)


@pytest.fixture
def builder(tmp_path, monkeypatch):
    builder = Builder(tmp_path)
    builder.header.write_text("#define VALUE 12345\n")
    builder.scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(builder.scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    nvrtc.stop_servers()
    yield builder
    nvrtc.stop_servers()
    assert not list(builder.scratch.iterdir())


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def workers(builder):
    """The ids of the servers and their children, which run in its temporary directory."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "cwd").startswith(str(builder.scratch.resolve())):
                found.add(int(process.name))
    return found


def only_server(builder):
    until(lambda: len(workers(builder)) == 1)
    return workers(builder).pop()


def is_all_gone(builder):
    return not workers(builder) and not list(builder.scratch.iterdir())


def client(builder, script):
    start = f"import os, sys\nfrom {__name__} import Builder\nbuilder = Builder(sys.argv[1])\n"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-uX", "dev", "-c", start + script, builder.root], text=True, **pipes)


@needs_pch
def test_the_header_is_parsed_once_and_changes_no_byte(builder, monkeypatch, request):
    socket.setdefaulttimeout(1e-6)  # as a program may
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    assert [builder(), builder(), builder()] == [PARSED, FORKED, FORKED]
    server, cubin = only_server(builder), builder.cubin
    assert os.getsid(server) == server
    assert [list(directory.iterdir()) for directory in builder.scratch.iterdir()] == [[]]
    assert "libcuda." not in Path(f"/proc/{server}/maps").read_text()  # it would not survive a fork
    monkeypatch.setattr(locate, "nvrtc_version", lambda: "12.6")
    assert builder() == ALONE
    assert builder.cubin == cubin


def test_an_nvrtc_without_precompiled_headers_starts_no_server(builder, monkeypatch):
    if HAS_PCH:
        monkeypatch.setattr(locate, "nvrtc_version", lambda: "12.6")
    assert [builder(), builder()] == [ALONE, ALONE]
    assert "12345" in builder.ptx
    assert is_all_gone(builder)


@needs_pch
def test_a_changed_flag_or_variable_gets_a_new_server(builder, monkeypatch):
    builder.header.write_text("#define VALUE EXTRA\n")
    for value in ("23456", "34567"):
        assert builder(flags=[*FLAGS, f"-DEXTRA={value}"]) == PARSED
        assert value in builder.ptx
    for variable, way in [("UNRELATED", FORKED), ("NVRTC_DISABLE_PCH", ALONE)]:
        monkeypatch.setenv(variable, "1")
        assert builder(flags=[*FLAGS, f"-DEXTRA={value}"]) == way


@needs_pch
def test_an_error_comes_with_its_log_and_spares_the_server(builder):
    for after in (PARSED, FORKED):  # the error is in the server's own build, and then in a child's
        with pytest.raises(BuildError, match=r'kernel.cu\(4\): error: identifier "oops" is undefined') as failure:
            builder("__device__ int x = oops;")
        assert "oops" in Path(str(failure.value).rpartition("(log: ")[2][:-1]).read_text()
        until(lambda: len(nvrtc._servers) == (after == FORKED))  # noqa: B023
        assert builder() == after


@needs_pch
@pytest.mark.parametrize("victims", ["child", "child and server"])
def test_a_build_whose_process_is_killed_is_repeated(builder, victims):
    builder()
    server, slow = only_server(builder), builder.root / "slow.h"
    slow.write_text("".join(f"__global__ void f{i}(int* x) {{ *x = {i}; }}\n" for i in range(20_000)))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(builder, f'#include "{slow}"')
        (child,) = until(lambda: workers(builder) - {server})
        os.kill(child, signal.SIGSTOP)
        slow.write_text("")
        for victim in [server] * ("server" in victims) + [child]:
            os.kill(victim, signal.SIGKILL)
        assert result.result(60) == ALONE
    assert "12345" in builder.ptx
    until(lambda: is_all_gone(builder))
    assert [builder(), builder()] == [PARSED, FORKED]


@needs_pch
def test_builds_that_wait_for_a_server_outlive_it(builder, monkeypatch):
    builder()
    os.kill(server := only_server(builder), signal.SIGSTOP)
    connect, waiting = nvrtc._Server._connect, threading.Barrier(4)
    monkeypatch.setattr(nvrtc._Server, "_connect", lambda self: (connect(self), waiting.wait(60))[0])
    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(builder) for _ in range(3)]
        waiting.wait(60)
        os.kill(server, signal.SIGKILL)
        assert [result.result(60) for result in results] == [ALONE] * 3
    until(lambda: is_all_gone(builder))


@needs_pch
def test_an_idle_server_ends_and_the_next_build_starts_another(builder, monkeypatch):
    monkeypatch.setattr(nvrtc, "IDLE_SECONDS", 0.3)
    for _ in range(2):
        assert builder() == PARSED
        until(lambda: not nvrtc._servers)
        assert is_all_gone(builder)


@needs_pch
def test_a_server_that_keeps_failing_is_given_up(builder, monkeypatch):
    monkeypatch.setattr(nvrtc, "IDLE_SECONDS", "not a number")
    started, start = [], nvrtc._Server
    monkeypatch.setattr(nvrtc, "_Server", lambda *arguments: started.append(1) or start(*arguments))
    assert [builder() for _ in range(5)] == [ALONE] * 5
    assert len(started) == 3


@needs_pch
def test_a_temporary_directory_that_is_long_full_or_missing(builder, monkeypatch):
    (long := builder.scratch.joinpath(*["é x" * 60] * 4)).mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with monkeypatch.context() as full:
        full.setattr(nvrtc, "_ROOM_BYTES", 2**80)
        assert builder() == ALONE
    assert [builder(), builder()] == [PARSED, FORKED]
    nvrtc.stop_servers()
    os.removedirs(long)
    builder.scratch.mkdir()
    assert builder() == ALONE


@needs_pch
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_a_server_ends_with_its_client_and_holds_none_of_its_pipes(builder, ending):
    with client(builder, f"print(builder()); os.close(1); sys.stdin.read(); {ending}") as process:
        assert process.stdout.read() == f"{PARSED}\n"
        assert workers(builder)
        process.stdin.close()
        assert not process.stderr.read()
    assert ending != "pass" or is_all_gone(builder)
    until(lambda: is_all_gone(builder))


@needs_pch
def test_a_forked_client_neither_uses_nor_ends_nor_keeps_its_parents_server(builder):
    script = """
import warnings
warnings.filterwarnings("ignore", ".*multi-threaded")
builder()
if not (child := os.fork()):
    sys.exit(print(builder()))
os.waitpid(child, 0)
print(builder())
if not os.fork():
    sys.stdin.read()
os._exit(0)
"""
    with client(builder, script) as process:
        process.wait(60)
        until(lambda: is_all_gone(builder))
        assert process.communicate() == (f"{PARSED}\n{FORKED}\n", "")


@needs_pch
def test_an_interrupted_build_leaves_the_server_working(builder):
    builder()
    os.kill(server := only_server(builder), signal.SIGSTOP)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            builder("#undef VALUE\n#define VALUE 777")
    finally:
        signal.signal(signal.SIGALRM, usual)
        os.kill(server, signal.SIGCONT)
    assert builder() == FORKED
    assert "12345" in builder.ptx


@needs_pch
def test_a_server_starts_ahead_of_any_build_unless_the_cache_has_a_kernel(builder, empty_cache, monkeypatch):
    def sources(value):
        kernel = f"__global__ void f(int* x) {{ *x = {value}; }}"
        return build.NvrtcSources(
            f'// {value}\n#include "{builder.header}"\n#pragma nv_hdrstop\n{kernel}\n', "", "sm_90a"
        )

    def start():
        monkeypatch.setattr(background, "_threads", {})
        for value in ("1", "2"):
            build.start_server(sources(value))
        (thread,) = background._threads.values()
        thread.join()

    for _ in range(2):
        start()
        only_server(builder)
    entry = build.build(sources("VALUE")).parent
    assert FORKED in (entry / "build.log").read_text()
    nvrtc.stop_servers()
    start()
    assert is_all_gone(builder)

    monkeypatch.setattr(locate, "nvrtc_version", lambda: "12.6")
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(builder.root / "other"))
    start()
    assert (build.build(sources("VALUE")).parent / nvrtc.CUBIN).read_bytes() == (entry / nvrtc.CUBIN).read_bytes()


@needs_pch
def test_a_program_that_ends_early_waits_for_neither_a_server_nor_the_worker(builder, empty_cache, monkeypatch):
    os.mkfifo(gate := builder.root / "gate")
    (cxx := builder.root / "c++").write_text(f'#!/bin/sh\n: > "$0.ran"; read word < "{gate}"\n')
    cxx.chmod(0o755)
    monkeypatch.setenv("CUTLASS_BACKEND_CXX", str(cxx))
    builder.header.write_text("".join(f"__device__ int f{i}() {{ return {i}; }}\n" for i in range(200_000)))
    script = """
from cutlass_backend.jit import build
from cutlass_backend.standalone import worker
build.start_server(build.NvrtcSources(f'#include "{builder.header}"\\n#pragma nv_hdrstop\\n', "", "sm_90a"))
worker.start_build(0)
sys.stdin.read()
"""
    with client(builder, script) as process:
        until(lambda: workers(builder) and Path(f"{cxx}.ran").exists())
        with gate.open("w"):  # the compiler ends once this is closed
            assert process.communicate(timeout=60) == ("", "")
            assert (process.returncode, is_all_gone(builder)) == (0, True)


def test_work_ahead_of_a_build_raises_nothing(empty_cache, monkeypatch):
    monkeypatch.setattr(background, "_threads", {})
    monkeypatch.setattr(threading, "excepthook", (raised := []).append)
    monkeypatch.setenv("CUTLASS_BACKEND_CC", "no such compiler")
    build.start_server(build.NvrtcSources("#pragma once\n#pragma nv_hdrstop\n", "", "sm_90a"))
    (thread,) = background._threads.values()
    thread.join()
    assert not raised and not empty_cache.exists()


RANK = """
import sys
from concurrent.futures import ThreadPoolExecutor
from cutlass_backend.jit import build

own, shared = ([build.NvrtcSources(f"// {name} {i}", "", "sm_90a") for i in range(2)] for name in (sys.argv[1], "all"))
with ThreadPoolExecutor(4) as pool:
    assert all(library.is_file() for library in pool.map(build.build, own + shared))
"""


def test_ranks_share_the_slots_and_build_each_kernel_once(empty_cache, tmp_path, monkeypatch):
    (cc := tmp_path / "cc").write_text('#!/bin/sh\necho 1 >> "$0.calls"; sleep 0.2; : > "$3"; echo -1 >> "$0.calls"\n')
    cc.chmod(0o755)
    monkeypatch.setenv("CUTLASS_BACKEND_CC", str(cc))
    monkeypatch.setenv("CUTLASS_BACKEND_BUILD_JOBS", "2")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank)]) for rank in range(3)]
    assert [rank.wait(200) for rank in ranks] == [0] * 3
    calls = list(map(int, cc.with_suffix(".calls").read_text().split()))
    assert calls.count(1) == 3 * 2 + 2
    assert max(accumulate(calls)) <= 2


def test_a_slot_is_freed_by_a_kill_and_not_awaited_for_ever(empty_cache):
    def seconds_to_take(patience):
        start = time.monotonic()
        with slots.hold("cc", lambda: 1, patience=patience):
            return time.monotonic() - start

    script = "from cutlass_backend.jit import slots\nwith slots.hold('cc', lambda: 1): input('held\\n')"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert seconds_to_take(0.2) >= 0.2
        holder.kill()
    assert seconds_to_take(60) < 30


def test_ranks_on_separate_cores_have_their_own_slots_unless_the_count_is_set(empty_cache, monkeypatch):
    def slot_files():
        for core in (0, 1):
            monkeypatch.setattr(os, "sched_getaffinity", lambda _, core=core: {core})
            with build._nvrtc_slot():
                pass
        return len(list(empty_cache.glob("locks/nvrtc-*-0.lock")))

    monkeypatch.setenv("CUTLASS_BACKEND_BUILD_JOBS", "1")
    assert slot_files() == 1
    monkeypatch.delenv("CUTLASS_BACKEND_BUILD_JOBS")
    assert slot_files() == 1 + 2
