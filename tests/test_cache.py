import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cutlass_backend import cache
from cutlass_backend.errors import CacheError

BUILDER = """
import sys, time
from cutlass_backend import cache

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
