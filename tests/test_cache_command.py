"""`cache list`, `prune`, `export` and `import`."""

import hashlib
import json
import os
import random
import stat
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from cutlass_backend import settings
from cutlass_backend.cli.main import main
from cutlass_backend.jit import archive, cache, inventory
from cutlass_backend.kernels import registry
from cutlass_backend.standalone.validation import Failure, ResultFile
from tests.caches import make_read_only, python
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS

A, B, C = (letter * 32 for letter in "abc")
GOLDEN = Path(__file__).with_name("fixtures") / "cache_archive_v1.zip"
TUNING = {"version": 2, "gpu": "H100", "problem": "8x8x8"}
FAILURE = {"problem": "8x8x8", "cause": "it wrote out of bounds", "repro": None}


@pytest.fixture
def cli(capsys, empty_cache):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(["cache", *map(str, words)])
        return stop.value.code, *capsys.readouterr()

    return run


def add_kernel(key, size=10_000, last_used=None):
    def fill(directory):
        (directory / "kernel.cu").write_text(f"void cutlass_plugin_sm90_{key[0]}() {{}}")
        (directory / "kernel.so").write_bytes(bytes(size))

    entry = cache.find_or_create("kernels", key, fill)
    if last_used:
        os.utime(entry, (last_used, last_used))
    return entry


def add_validation(key, passed=(), failure=None):
    result = {"version": 1, "kernel": f"cutlass_plugin_sm90_{key[0]}", "gpu": "H100", "driver": "580.1"}
    cache.write_file("verdicts", f"{key}.json", json.dumps({**result, "passed": passed, "failure": failure}))


def add_one_of_each():
    add_kernel(A)
    cache.find_or_create("workers", A, lambda directory: (directory / "worker").touch(0o700))
    cache.write_file("stock", f"{A}-{B}.json", json.dumps({"version": 1, "kernel": {}}))
    cache.write_file("tuning", f"{A}.json", json.dumps(TUNING))
    add_validation(A, failure=FAILURE)
    (folder := cache.section("failures") / "cutlass_plugin_sm90_a-8x8x8").mkdir()
    (folder / "manifest.json").write_text("{}")


def held(*sections):
    return sorted(item.path.name[0] for item in inventory.items(*sections))


def tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_an_absent_cache_is_listed_and_pruned_without_being_made(cli, empty_cache):
    assert "0 bytes" in cli()[1]
    assert cli("prune", "--max-size", "0") == (0, "Removed nothing. The cache holds 0 bytes.\n", "")
    assert not empty_cache.exists()


def test_the_records_that_the_package_writes_are_known_as_ours(empty_cache):
    registry.index_stock_kernel(kernel := STOCK_SM80_KERNELS[0])
    ResultFile(kernel, empty_cache / A / "kernel.so", "H100").add_failure(Failure(**FAILURE))
    assert {x.section: x.is_validation_failure for x in inventory.items()} == {"stock": False, "verdicts": True}


def test_list_gives_sections_failures_and_on_request_kernels(cli):
    add_one_of_each()
    add_kernel(B, 2_000_000, last_used=1e9)
    status, out, _ = cli()
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, out) == cli("list")[:2]
    assert {"kernels 2 2.0 MB", "total 7 2.0 MB", "runners 0 0 bytes"} <= set(rows)
    assert rows[-1] == "cutlass_plugin_sm90_a H100 580.1 8x8x8 it wrote out of bounds"
    assert "cutlass_plugin_sm90_b 2.0 MB 2001-09-0" in " ".join(cli("list", "--kernels")[1].split())


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 2 * 10**9) for text in ("2GB", "2gb", " 2 G ", "2\xa0GB", "2000MB", "2_000_000_000", "2.GB")),
        *(("1.5GiB", 3 * 2**29), ("512Mi", 2**29), (".5tb", 5 * 10**11), ("10 bytes", 10), ("0", 0)),
    ],
)
def test_sizes_are_forgiving(cli, monkeypatch, text, size):
    asked = []
    monkeypatch.setattr(inventory, "shrink", lambda size: asked.append(size) or inventory.Outcome())
    assert (cli("prune", "--max-size", text)[0], asked) == (0, [size])


@pytest.mark.parametrize(
    "text", ["", "GB", "-1GB", "1,5GB", "2XB", "nan", "1e999", "2\nx", pytest.param("9" * 5000, id="9s")]
)
def test_any_other_size_is_refused_in_one_line(cli, text):
    add_kernel(A)
    status, _, err = cli("prune", "--max-size", text)
    assert (status, err.count("\n"), held()) == (2, 1, ["a"])
    assert "is not a size such as" in err


def test_the_least_recently_used_go_first_and_records_last(cli):
    add_validation(A, failure=FAILURE)
    add_validation(B, ["8x8x8"])
    for age, key in enumerate([A, B, C]):
        add_kernel(key, last_used=1e9 + age)
    cache.find("kernels", A)
    assert cli("prune", "--max-size", "25kB")[1].startswith("Removed 1 kernel.")
    assert held("kernels") == ["a", "c"]
    cli("prune", "--max-size", "1kB")
    assert (held("kernels"), held("verdicts")) == ([], ["a", "b"])
    cli("prune", "--max-size", "0")
    assert held() == ["a"]


@pytest.mark.parametrize("section", ["tuning", "verdicts"])
def test_records_are_forgotten_alone(cli, section):
    add_one_of_each()
    assert cli("prune", "--forget", section.upper())[0] == 0
    assert (held(section), len(held())) == ([], 5)


def test_prune_leaves_all_that_is_not_ours(cli, empty_cache, tmp_path):
    theirs = {
        "thesis.tex": "",
        "kernels/linux/Makefile": "",
        "kernels/notes.draft-12345678": "",
        f"kernels/{B}/manifest.json": '{"version": 1, "files": {"data": ""}}',
        f"tuning/{B}.json": '{"version": 1, "learning_rate": 0.1}',
        "tuning/piano.json": json.dumps(TUNING),
        "failures/monday/manifest.json": "{}",
        "runners": "a list of them",
        "../elsewhere/manifest.json": '{"version": 1, "files": {"kernel.so": ""}}',
    }
    for name, text in theirs.items():
        (empty_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (empty_cache / name).write_text(text)
    (empty_cache / "kernels" / C).symlink_to(tmp_path / "elsewhere")
    before = tree(tmp_path)
    add_one_of_each()
    (empty_cache / "kernels" / A / "link").symlink_to(tmp_path / "elsewhere")
    assert cli("prune", "--max-size", "0", "--forget", "tuning", "--forget", "verdicts")[0] == 0
    assert before.items() <= tree(tmp_path).items()
    assert not [*empty_cache.rglob(f"{A}*"), *empty_cache.rglob("cutlass_plugin_*")]


def test_prune_spares_what_a_live_process_uses_or_builds_and_clears_up_after_it(cli, empty_cache):
    script = f"""
from cutlass_backend.jit import cache
cache.find("kernels", "{A}")
with cache.locked("autotune-{A}"):
    cache.find_or_create("kernels", "{C}", lambda _: input("building\\n"))
"""
    add_kernel(A)
    add_kernel(B)
    fresh, dead = (cache.section("tuning") / f"{key}.json.draft-{'0' * 16}" for key in (A, B))
    fresh.touch()
    dead.touch()
    os.utime(dead, (1e9, 1e9))
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        out = cli("prune", "--max-size", "0")[1]
        assert out.startswith("Removed 1 kernel, 1 draft.")
        assert "that running processes use" in out
        assert held() == ["a"]
        assert list(empty_cache.glob(f"kernels/{C}.draft-*"))
        assert (lock := cache.lock_file(f"autotune-{A}")).exists()
        job.kill()
    assert cli("prune", "--max-size", "0")[1].startswith("Removed 1 kernel, 1 draft.")
    assert (os.listdir(empty_cache / "kernels"), fresh.exists(), lock.exists()) == ([], True, False)


def test_builders_always_get_a_whole_entry_beside_a_pruner(empty_cache):
    script = """
import os, time
from cutlass_backend.jit import cache

for turn in range(25):
    if not os.fork():  # so that the entry is free to be pruned again
        entry = cache.find_or_create("kernels", f"{turn % 3:032x}", lambda x: (x / "kernel.so").write_text("whole"))
        time.sleep(0.002)
        os._exit((entry / "kernel.so").read_text() != "whole")
    assert os.wait()[1] == 0
"""
    builders, removed = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)], 0
    while any(builder.poll() is None for builder in builders):
        inventory.clear_drafts()
        removed += len(inventory.shrink(0).removed)
        time.sleep(0.002)
    assert [builder.returncode for builder in builders] == [0, 0, 0]
    assert removed


def test_a_read_only_cache_is_listed_and_exported_but_not_pruned(empty_cache, tmp_path):
    add_one_of_each()
    make_read_only(empty_cache)
    script = """
import sys
from cutlass_backend.cli.main import main

sys.stderr = sys.stdout
for words in (["list"], ["export", sys.argv[1]], ["prune", "--max-size", "0"]):
    try:
        main(["cache", *words])
    except SystemExit as stop:
        print("status", stop.code)
"""
    out = python(script, tmp_path / "out.zip", obeying_modes=True)
    assert ("(read-only)" in out, out.count("status 0"), len(held())) == (True, 2, 6)
    assert "Permission denied. Set CUTLASS_BACKEND_CACHE_DIR" in out.splitlines()[-2]


def test_an_export_holds_whole_entries_and_records_alone(cli, empty_cache, tmp_path):
    add_one_of_each()
    (add_kernel(B) / "kernel.so").write_text("truncated")
    (empty_cache / f"kernels/{C}.draft-12345678").mkdir()
    assert cli("export", tmp_path / "out.zip")[0] == 0
    with zipfile.ZipFile(tmp_path / "out.zip") as ours, zipfile.ZipFile(GOLDEN) as golden:
        assert {x: ours.read(x) for x in ours.namelist()} == {x: golden.read(x) for x in golden.namelist()}
        assert not [name for name in ours.namelist() if A not in name and name != "index.json"]


def test_export_overwrites_only_a_file_and_only_when_forced(cli, tmp_path):
    (out := tmp_path / "out.zip").write_text("precious")
    assert (cli("export", out)[0], out.read_text()) == (2, "precious")
    assert (cli("export", out, "--force")[0], zipfile.is_zipfile(out)) == (0, True)
    os.mkfifo(tmp_path / "pipe")
    assert cli("export", tmp_path / "pipe", "--force")[0] == cli("import", tmp_path / "pipe")[0] == 2
    assert "cannot write" in cli("export", tmp_path / "no/such.zip")[2]


def test_version_1_is_imported_with_programs_executable_and_again_changes_nothing(cli, empty_cache):
    assert (
        "Added 1 kernel, 1 stock description, 1 tuning record, 1 validation result, 1 worker"
        in cli("import", GOLDEN)[1]
    )
    assert (cache.find("kernels", A) / "kernel.so").read_bytes() == bytes(10_000)
    assert os.access(cache.find("workers", A) / "worker", os.X_OK)
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o700
    assert cli("import", GOLDEN)[1].startswith("Added nothing")


def test_import_keeps_whole_entries_and_every_failure(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(settings.cache_dir.variable, str(tmp_path / "theirs"))
        for key, failure in [(A, None), (B, FAILURE), (C, None)]:
            add_kernel(key, 5)
            add_validation(key, ["1x1x1"], failure)
        cli("export", tmp_path / "out.zip")
    for key, failure in [(A, FAILURE), (B, None), (C, None)]:
        add_validation(key, ["2x2x2"], failure)
    in_use, damaged = (add_kernel(key, 7) / "kernel.so" for key in (A, B))
    damaged.write_text("")
    inode = in_use.stat().st_ino
    assert cli("import", tmp_path / "out.zip")[1].startswith("Added 2 kernels, 2 validation results")
    assert (in_use.stat().st_ino, in_use.read_bytes(), damaged.read_bytes()) == (inode, bytes(7), bytes(5))
    results = [json.loads(cache.read_file("verdicts", f"{key}.json")) for key in (A, B, C)]
    assert [result["failure"] for result in results] == [FAILURE, FAILURE, None]
    assert sorted(results[2]["passed"]) == ["1x1x1", "2x2x2"]


def write_archive(path, name=f"kernels/{B}/kernel.so", mode=stat.S_IFREG, listed=b"text", **header):
    """A good entry, and then one more file."""
    good = f"kernels/{A}/kernel.so"
    files = {x: {"sha256": hashlib.sha256(text).hexdigest()} for x, text in [(good, b"good"), (name, listed)] if text}
    with zipfile.ZipFile(path, "w") as out:
        out.writestr(good, b"good")
        member = zipfile.ZipInfo(name)
        member.external_attr = mode << 16
        out.writestr(member, b"text")
        out.writestr("index.json", json.dumps({"format": archive.FORMAT, "version": 1, "files": files, **header}))
    return path


def assert_refused(cli, path, cause):
    before = tree(path.parent)
    status, out, err = cli("import", path)
    assert (status, out, err.count("\n"), tree(path.parent)) == (1, "", 1, before)
    assert cause in err


@pytest.mark.parametrize(
    "name",
    [
        "{beside}/escaped",
        "../escaped",
        f"kernels/{B}/../../../escaped",
        f"kernels/{B}/..",
        f"kernels/{B}/manifest.json",
        f"kernels/{B}/kernel.so\n",
        f"kernels/{B}/a/kernel.so",
        f"kernels\\{B}\\kernel.so",
        f"kernels/{B}.lock",
        "locks/tuning.lock",
        "tuning/.bashrc",
    ],
)
def test_import_refuses_names_that_no_cache_has(cli, tmp_path, name):
    assert_refused(cli, write_archive(tmp_path / "in.zip", name.format(beside=tmp_path)), "is no name in a cache")


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        *(({"mode": kind}, "not a regular file") for kind in (stat.S_IFLNK, stat.S_IFCHR, stat.S_IFIFO)),
        ({"listed": b"other"}, "does not match its checksum"),
        ({"listed": None}, "not those of its index"),
        ({"name": f"kernels/{B}/kernel.cu"}, "has no kernel.so"),
        ({"name": f"verdicts/{B}.json"}, "is no record"),
        ({"version": 2}, "its version is 2, and this release reads 1"),
        ({"format": "other"}, "index.json is not ours"),
    ],
)
def test_import_checks_everything_before_it_adds_anything(cli, tmp_path, flaw, cause):
    assert_refused(cli, write_archive(tmp_path / "in.zip", **flaw), cause)


@pytest.mark.parametrize(("limit", "cause"), [("MAX_FILE_BYTES", "is larger than"), ("MAX_TOTAL_BYTES", "unpacks to")])
def test_import_bounds_sizes(cli, tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(archive, limit, 3)
    assert_refused(cli, write_archive(tmp_path / "in.zip"), cause)


def test_import_takes_no_mode_from_the_archive(cli, tmp_path, empty_cache):
    assert cli("import", write_archive(tmp_path / "in.zip", mode=stat.S_IFREG | 0o6777))[0] == 0
    assert stat.S_IMODE((empty_cache / f"kernels/{B}/kernel.so").stat().st_mode) == 0o644


def test_a_foreign_or_truncated_file_gets_one_line(cli, tmp_path):
    path = tmp_path / "in.zip"
    for content in (b"", b"hello", GOLDEN.read_bytes()[:-30], GOLDEN.read_bytes().replace(b"index", b"other")):
        path.write_bytes(content)
        assert_refused(cli, path, "is damaged, or not from `cache export`")


def test_a_flipped_bit_is_refused_or_harmless(cli, tmp_path):
    cli("import", GOLDEN)
    generator, statuses = random.Random(0), set()
    for _ in range(150):
        content = bytearray(GOLDEN.read_bytes())
        content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        (tmp_path / "in.zip").write_bytes(content)
        status, out, err = cli("import", tmp_path / "in.zip")
        assert err.count("\n") == 1 if status else out.startswith("Added nothing")
        statuses.add(status)
    assert statuses == {0, 1}
