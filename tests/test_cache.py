"""The store itself: among ranks, threads and forks, and who may use it."""

import os
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from cutlass_backend import settings
from cutlass_backend.errors import CacheError
from cutlass_backend.jit import cache
from tests.caches import as_user, make_read_only, python

BUILDER = """
import sys, time
from cutlass_backend.jit import cache

def fill(directory):
    (directory / "payload").write_text("half")
    print("building", flush=True)
    time.sleep(float(sys.argv[1]))
    (directory / "payload").write_text("whole")

print((cache.find_or_create("things", "key", fill) / "payload").read_text())
"""


def start_builder(seconds):
    return subprocess.Popen([sys.executable, "-c", BUILDER, str(seconds)], stdout=subprocess.PIPE, text=True)


def create(fills):
    def fill(directory):
        fills.append(directory)
        (directory / "payload").write_text("whole")

    return cache.find_or_create("things", "key", fill)


def test_eight_processes_build_once_after_one_is_killed_midway(empty_cache):
    with start_builder(600) as victim:
        assert victim.stdout.readline() == "building\n"
        others = [start_builder(0.2) for _ in range(8)]
        victim.kill()
    outputs = sorted(process.communicate(timeout=120)[0] for process in others)
    assert outputs == ["building\nwhole\n", *["whole\n"] * 7]
    assert not list(empty_cache.rglob("*draft*"))


def test_threads_build_once(empty_cache):
    fills = []
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create, [fills] * 8))) == 1
    assert len(fills) == 1


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("payload", "wh"),
        ("payload", None),
        ("manifest.json", None),
        ("manifest.json", "{"),
        ("manifest.json", "[]"),
        ("manifest.json", '{"version": 1, "files": {}}'),
    ],
)
def test_damage_is_rebuilt(empty_cache, file, damage):
    fills = []
    path = create(fills) / file
    if damage is None:
        path.unlink()
    else:
        path.write_text(damage)
    assert (create(fills) / "payload").read_text() == "whole"
    assert len(fills) == 2


def test_the_cache_is_private(empty_cache):
    create([])
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o700


def test_an_unusable_directory_names_the_setting(empty_cache):
    empty_cache.write_text("a file is in the way")
    with pytest.raises(CacheError, match="Set CUTLASS_BACKEND_CACHE_DIR"):
        create([])
    assert empty_cache.read_text() == "a file is in the way"
    with cache.locked("tuning"):
        assert cache.read_file("things", "name") is None


def test_a_rebuild_leaves_the_old_file_to_those_who_have_it_open(empty_cache):
    entry = create([])
    with open(entry / "payload") as loaded:
        (entry / "manifest.json").unlink()
        cache.find_or_create("things", "key", lambda directory: (directory / "payload").write_text("newer"))
        assert (loaded.read(), (entry / "payload").read_text()) == ("whole", "newer")


def test_a_full_disk_gives_the_fix_and_keeps_no_draft(empty_cache):
    with pytest.raises(CacheError, match=r"No space left on device\. Make room with `cutlass-backend cache prune"):
        cache.find_or_create("things", "key", lambda _: Path("/dev/full").write_text("x"))
    assert not list(empty_cache.rglob("*draft*"))


def test_no_update_is_lost_among_processes_and_threads(empty_cache):
    script = """
from concurrent.futures import ThreadPoolExecutor
from cutlass_backend.jit import cache

def count(_):
    cache.update_file("things", "updated", lambda text: str(int(text or 0) + 1))
    with cache.locked("tuning"), cache.locked("tuning"):
        cache.write_file("things", "locked", str(int(cache.read_file("things", "locked") or 0) + 1))

with ThreadPoolExecutor(4) as pool:
    list(pool.map(count, range(40)))
"""
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(python, [script] * 3))
    assert cache.read_file("things", "updated") == cache.read_file("things", "locked") == b"120"


def test_a_child_forked_during_a_build_neither_keeps_its_lock_nor_deadlocks(empty_cache):
    script = """
import os, signal, threading
from cutlass_backend.jit import cache

building = threading.Event()

def build_forever():
    with cache.locked("tuning"):
        cache.find_or_create("things", "key", lambda _: building.set() or threading.Event().wait())

threading.Thread(target=build_forever).start()
building.wait()
if os.fork():
    os._exit(0)  # with both locks held
signal.alarm(30)
with cache.locked("tuning"):
    print(cache.find_or_create("things", "key", lambda directory: (directory / "payload").touch()).name)
"""
    assert python(script) == "key\n"


def test_a_child_forked_as_a_compiler_starts_does_not_hold_up_the_build(empty_cache):
    script = """
import os, threading, time
from cutlass_backend.jit import command

def lingering_pipe(pipe=os.pipe):
    ends = pipe()
    starting.set()
    time.sleep(0.1)
    return ends

(until_parent_ends, alive), starting, os.pipe = os.pipe(), threading.Event(), lingering_pipe
build = threading.Thread(target=command.ask, args=["true"], daemon=True)
build.start()
starting.wait()
if not os.fork():
    os.close(alive)
    os.read(until_parent_ends, 1)
    os._exit(0)
build.join(20)
print(build.is_alive())
"""
    assert python(script) == "False\n"


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.delenv(settings.cache_dir.variable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg/cutlass_backend"


@contextmanager
def umask(mask):
    usual = os.umask(mask)
    try:
        yield
    finally:
        os.umask(usual)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mask", [0, 0o177, 0o277])
def test_the_default_cache_is_private_under_any_umask(default_cache, mask):
    with umask(mask):
        create([])
        cache.update_file("things", "name", lambda _: "text")
    assert mode(default_cache) == mode(default_cache.parent) == 0o700
    assert {mode(path) for path in default_cache.rglob("*")} == {0o755, 0o644}


def test_a_default_cache_that_others_could_read_is_made_private(default_cache):
    entry = create([])
    default_cache.chmod(0o755)
    assert cache.find("things", "key") == entry
    assert mode(default_cache) == 0o700


@pytest.mark.parametrize(("bits", "is_ours"), [(0o770, True), (0o707, True), (0o700, False)])
def test_a_default_cache_that_others_could_fill_is_used_only_by_name(default_cache, monkeypatch, bits, is_ours):
    entry = create([])
    cache.write_file("things", "name", "text")
    default_cache.chmod(bits)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + (not is_ours))
    assert cache.find("things", "key") is cache.read_file("things", "name") is None
    cause = "other users can write" if is_ours else "belongs to another user"
    with pytest.raises(CacheError, match=f"{cause}.*et CUTLASS_BACKEND_CACHE_DIR"):
        create([])
    monkeypatch.setenv(settings.cache_dir.variable, str(default_cache))
    assert (cache.find("things", "key"), mode(default_cache)) == (entry, bits)


@pytest.mark.parametrize("home", [None, ""])
def test_a_user_without_a_home_gets_a_private_cache(default_cache, tmp_path, monkeypatch, home):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "")
    if home is None:
        monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert settings.cache_dir().parent == tmp_path
    assert mode(create([]).parent.parent) == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("bits", [0o2770, 0o770])
def test_the_users_of_a_group_share_a_named_cache(monkeypatch, bits):
    script = """
os.umask(0o077)
with cache.locked("tuning"):
    cache.update_file("things", "users", lambda text: f"{(text or b'').decode()}{os.getuid()} ")
entry = cache.find_or_create("things", "key", lambda directory: (directory / "payload").write_text(str(os.getuid())))
print((entry / "payload").read_text(), flush=True)
(entry / "payload").write_text("damaged")
cache.find_or_create("things", "other", lambda directory: os._exit(0))
"""
    with tempfile.TemporaryDirectory() as shared:
        os.chown(shared, 0, 4000)
        os.chmod(shared, bits)
        monkeypatch.setenv(settings.cache_dir.variable, shared)
        assert [python(as_user(user, group=4000) + script) for user in (4001, 4002)] == ["4001\n", "4002\n"]
        assert cache.read_file("things", "users") == b"4001 4002 "
        assert [draft.stat().st_uid for draft in Path(shared).rglob("*draft*")] == [4002]
        assert not any(mode(path) & stat.S_IWOTH for path in Path(shared).rglob("*"))


def test_a_read_only_cache_serves_what_it_has_and_explains_the_rest(empty_cache):
    create([])
    cache.write_file("things", "name", "text")
    make_read_only(empty_cache)
    script = """
from cutlass_backend.jit import cache
from cutlass_backend.errors import CacheError

with cache.locked("tuning"):
    print(cache.is_read_only(), cache.find_or_create("things", "key", None).name, cache.read_file("things", "name"))
for write in (cache.find_or_create, cache.update_file, cache.write_file):
    try:
        write("things", "other", "unused")
    except CacheError as error:
        print(error)
"""
    served, *refusals = python(script, obeying_modes=True).splitlines()
    assert served == "True key b'text'"
    assert refusals == refusals[:1] * 3
    assert "Permission denied. Set CUTLASS_BACKEND_CACHE_DIR" in refusals[0]
