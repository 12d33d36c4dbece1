"""Accents in files and in paths, in locales that cannot spell them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cutlass_backend.jit import cache, locate

RESULTS = Path(__file__).parent / "fixtures/bench_results_v1.jsonl"
# Python would otherwise treat the C locale as UTF-8.
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
LATIN_1 = ASCII | {"PYTHONIOENCODING": "latin-1"}


def python(*arguments, locale=ASCII):
    child = subprocess.run([sys.executable, *arguments], env=os.environ | locale, capture_output=True, check=False)
    assert b"Traceback" not in child.stderr, child.stderr.decode(errors="replace")
    return child


def command(*words, locale=ASCII):
    return python("-m", "cutlass_backend", *words, locale=locale)


@pytest.mark.parametrize(
    ("locale", "text", "shown"),
    [(ASCII, "é漢", "é漢".encode()), (LATIN_1, "é漢", b"\xe9\\u6f22"), (ASCII, "\\ud800", b"\\ud800")],
)
def test_compare_prints_any_text(tmp_path, locale, text, shown):
    edited = RESULTS.read_text(encoding="utf-8").replace("made-up", text).replace('"default"', f'"{text}"')
    (new := tmp_path / "new.jsonl").write_text(edited, encoding="utf-8")
    child = command("compare", RESULTS, new, locale=locale)
    assert child.returncode == 0
    assert b"baseline default -> " + shown in child.stdout
    assert b"a made-up card -> a " + shown + b" card" in child.stdout


def test_an_error_spells_its_path(tmp_path):
    (empty := tmp_path / "résultats.jsonl").touch()
    child = command("compare", RESULTS, empty)
    assert child.returncode == 2
    assert os.fsencode(f"{empty} holds no results") in child.stderr


def test_the_cache_lists_a_failure_with_accents(empty_cache):
    result = {"version": 1, "kernel": "k", "passed": [], "failure": {"problem": "8x8x8", "cause": "échec"}}
    cache.write_file("verdicts", f"{'a' * 32}.json", json.dumps(result, ensure_ascii=False))
    assert "échec".encode() in command("cache").stdout


def test_a_build_keeps_accents_in_its_source_its_log_and_its_path(tmp_path):
    script = r"""
from cutlass_backend.jit import build
build.build(build.NvrtcSources("// caf\xe9", "#warning d\xe9j\xe0", "sm_90a"))
"""
    locale = ASCII | {"CUTLASS_BACKEND_CACHE_DIR": str(tmp_path / "données")}
    python("-c", script, locale=locale)
    (log,) = tmp_path.rglob("build.log")
    assert log.with_name("kernel.cu").read_text(encoding="utf-8") == "// café"
    assert "déjà" in log.read_text(encoding="utf-8")
    library = command("build", "--shape", "64x64x64", locale=locale).stdout.strip()
    assert os.path.isfile(library)


@pytest.mark.slow
def test_a_standalone_folder_keeps_accents_in_its_licences_and_its_path(tmp_path):
    (checkout := tmp_path / "modèles").mkdir()
    (checkout / "LICENSE.txt").write_text(licence := "© Société", encoding="utf-8")
    subprocess.run(["cp", "-rs", locate.cutlass_headers(), checkout / "include"], check=True)
    locale = ASCII | {"CUTLASS_BACKEND_CUTLASS_DIR": str(checkout)}
    child = command("repro", "--shape", "64x64x64", "--out", folder := tmp_path / "été", locale=locale)
    assert child.stdout.strip() == os.fsencode(folder / "repro")
    assert licence in (folder / "licenses/cutlass.txt").read_text(encoding="utf-8")
