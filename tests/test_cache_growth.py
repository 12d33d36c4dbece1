"""Ten times more entries cost about ten times more work. Work is counted in function calls, which do not vary."""

import json
import sys

import pytest

from cutlass_backend import settings
from cutlass_backend.cli.main import main
from cutlass_backend.jit import archive, cache, inventory
from tests.caches import python

FEW, MANY = 25, 250


def fill(count):
    for key in (f"{index:032x}" for index in range(count)):
        cache.find_or_create("kernels", key, lambda directory: (directory / "kernel.so").write_bytes(b"code"))
        cache.write_file("tuning", f"{key}.json", json.dumps({"version": 2, "gpu": "H100", "problem": "8x8x8"}))
        cache.write_file(
            "verdicts", f"{key}.json", json.dumps({"version": 1, "kernel": "", "passed": [], "failure": 0})
        )


def calls_of(*words):
    calls = 0

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    with pytest.raises(SystemExit) as stop:
        sys.setprofile(count)
        try:
            main(["cache", *map(str, words)])
        finally:
            sys.setprofile(None)
    assert stop.value.code == 0
    return calls


def test_every_cache_command_is_linear_in_the_entries(tmp_path, monkeypatch):
    work = {}
    for count in (FEW, MANY):
        monkeypatch.setenv(settings.cache_dir.variable, str(tmp_path / f"source-{count}"))
        fill(count)
        work[count] = {"export": calls_of("export", exported := tmp_path / f"{count}.zip")}
        monkeypatch.setenv(settings.cache_dir.variable, str(tmp_path / f"target-{count}"))
        work[count] |= {"import": calls_of("import", exported), "import again": calls_of("import", exported)}
        assert len(inventory.items()) == 3 * count
        work[count] |= {"list": calls_of("list", "--kernels"), "prune": calls_of("prune", "--max-size", "0")}
        assert not inventory.items()
    growth = {command: work[MANY][command] / work[FEW][command] for command in work[FEW]}
    assert max(growth.values()) < 10.5, growth


def test_an_import_leases_nothing(empty_cache, tmp_path):
    """Each lease makes every later one slower, inside the OS, where calls do not show it."""
    script = "from tests.test_cache_growth import fill; fill(3)"
    python(script)
    archive.export(tmp_path / "all.zip")
    prune = "from cutlass_backend.jit import inventory; print(len(inventory.shrink(0).removed))"
    assert python(prune) == "9\n"
    assert archive.merge(tmp_path / "all.zip")["kernels"] == 3
    assert not archive.merge(tmp_path / "all.zip")
    assert python(prune) == "9\n"
