"""scripts/measure with small commands as its pieces, and scripts/update-figures on made-up figures."""

import shlex
import subprocess
from dataclasses import replace

import pytest
from click.testing import CliRunner

from cutlass_backend.bench import results
from cutlass_backend.bench.results import Figure
from cutlass_backend.cli.bench import bench
from cutlass_backend.errors import UnsupportedError
from scripts import measure
from scripts.update_figures import update_figures

PIECE = """
import pathlib, sys
name = sys.argv[1]
print(name, file=open("runs", "a"))
if "--json" in sys.argv:
    print(sys.argv[-1], file=open(sys.argv[-3], "a"))
print("output of", name)
sys.exit(pathlib.Path(f"{name}.fails").exists())
"""
END = "<!-- end of figures -->"
ENVIRONMENT = {"gpu": "A card", "commit": "abc1234", "driver": "1.0", "cores": 16}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the command's result, and the pieces that it ran."""
    (tmp_path / "piece.py").write_text(PIECE)
    monkeypatch.setattr(measure, "ROOT", tmp_path)
    monkeypatch.setattr(measure, "PIECES", {name: f"piece {name}" for name in measure.PIECES})
    monkeypatch.setattr(measure, "require_gpu", lambda: "A card")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))

    def run(line):
        (tmp_path / "runs").write_text("")
        result = CliRunner().invoke(measure.measure, [*line.split(), "--out", str(tmp_path / "out")])
        return result, (tmp_path / "runs").read_text().split()

    return run


def test_the_test_pieces_cover_each_file_once():
    lean = [x for name, line in measure.TESTS.items() if name != "test-stock" for x in shlex.split(line)]
    files = [str(path.relative_to(measure.ROOT)) for path in measure.ROOT.glob("tests/sm90/test_*.py")]
    assert sorted(x for x in lean if x.startswith("tests/")) == sorted([*files, "tests/sm80"])


@pytest.mark.parametrize("piece", measure.BENCHMARKS)
def test_bench_takes_each_pieces_arguments(piece, monkeypatch, tmp_path):
    def no_gpu():
        raise UnsupportedError("the arguments were fine")

    monkeypatch.setattr("cutlass_backend.cli.bench.require_gpu", no_gpu)
    arguments = [*shlex.split(measure.BENCHMARKS[piece])[2:], "--json", str(tmp_path / "out"), "--commit", "abc"]
    assert str(CliRunner().invoke(bench, arguments).exception) == "the arguments were fine"


def test_a_run_resumes_with_what_has_not_passed_at_this_commit(run, tmp_path):
    (tmp_path / "moe.fails").touch()
    result, ran = run("moe test-sm80 linears --commit one")
    assert (result.exit_code, ran) == (1, ["moe", "test-sm80", "linears"])
    assert "these pieces failed: moe" in result.output
    assert (tmp_path / "out/moe.log").read_text() == "output of moe\n"

    (tmp_path / "moe.fails").unlink()
    result, ran = run("--list --commit one")
    assert ([x.split()[0] for x in result.output.splitlines() if " passed " in x], ran) == (
        ["test-sm80", "linears"],
        [],
    )
    assert run("benchmarks --commit one")[1] == [name for name in measure.BENCHMARKS if name != "linears"]
    assert run("moe --commit one --again")[1] == run("moe --commit two")[1] == ["moe"]
    assert (tmp_path / "out/moe.jsonl").read_text() == "two\n"


def test_the_commit_comes_from_git_and_uncommitted_code_is_never_resumed(run, tmp_path):
    result, ran = run("moe")
    assert (result.exit_code, "give it with --commit" in result.output, ran) == (2, True, [])
    (tmp_path / ".gitignore").write_text("runs\nout\n__pycache__\n")
    for line in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m first"):
        subprocess.run(["git", *line.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "README.md").write_text("The manual does not change what is measured.")
    assert [run("moe")[1] for _ in range(2)] == [["moe"], []]
    (tmp_path / "new.py").touch()
    assert [run("moe")[1] for _ in range(2)] == [["moe"], ["moe"]]
    assert (tmp_path / "out/moe.jsonl").read_text().endswith("-dirty\n")


def test_nothing_passes_without_a_gpu(run, monkeypatch):
    def no_gpu():
        raise UnsupportedError("there is no GPU")

    monkeypatch.setattr(measure, "require_gpu", no_gpu)
    result, ran = run("tests --commit one")
    assert (result.exit_code, "there is no GPU" in result.output, ran) == (1, True, [])


def figure(section, op, work, us, baseline_us):
    times = {"us": us, "baseline": "theirs", "baseline_us": baseline_us, "noise": 0.01}
    return Figure(section=section, op=op, work=work, dtype="bf16", environment=ENVIRONMENT, **times)


FIGURES = [
    figure("linears", "int4", "1x4096x4096", 5, 99),  # which the next one replaces
    figure("linears", "int4", "1x4096x4096", 5, 20),
    figure("linears", "int4", "1x2048x2048", 5, 5),
    figure("linears", "int4", "777x4096x4096", 50, 100),
    figure("linears", "dense", "1x4096x4096", 10, 20),
    figure("invariant", "dense", "1x4096x4096", 40, 10),
    figure("invariant", "dense", "16x4096x4096", 10, 10),
    figure("generate", "int4, token", "llama, batch 8", 4000, 8000),
    figure("generate", "int4, first token", "llama, batch 8", 30_000, 33_000),
    figure("moe", "int4", "Qwen, 1 tokens", 20, 60),
    figure("moe", "int4", "Qwen, 4096 tokens, skewed", 600, 900),
    figure("startup", "cold", "compiling", 8e6, 4e6),
]


@pytest.fixture
def update(tmp_path):
    """Gives the command's result, and the page after it."""
    pytest.importorskip("matplotlib")

    def update(page, *files):
        (tmp_path / "benchmarks.md").write_text(page)
        paths = [tmp_path / f"{index}.jsonl" for index in range(len(files))]
        for path, figures in zip(paths, files, strict=True):
            path.unlink(missing_ok=True)
            results.append(path, figures)
        result = CliRunner().invoke(update_figures, [*map(str, paths), "--docs", str(tmp_path)])
        return result, (tmp_path / "benchmarks.md").read_text()

    return update


def marked(marker, table="stale"):
    return f"Before.\n<!-- figures: {marker} -->\n{table}\n{END}\nAfter.\n"


@pytest.mark.parametrize(
    ("marker", "last_row"),
    [
        ("rows startup", "| cold | compiling | theirs | 4.0 s | 8.0 s | 0.50 |"),
        ("rows startup,invariant", "| dense | 16x4096x4096 | theirs | 10.0 us | 10.0 us | 1.00 |"),
        (
            "layers moe",
            "| Qwen, baseline | (60.0 us) | (900.0 us) |\n| Qwen, int4 | 3.00 (20.0 us) | 1.50 (600.0 us) |",
        ),
        ("shapes linears int4", "| 2048x2048 | 1.00 (5.0 us) |  |"),
        ("means linears", "| int4 without Llama-3.2-1B | 4.00 | 2.00 | 2.00 at 777x4096x4096 |"),
        ("means invariant", "| dense | 0.25 | 1.00 | 0.50 | 0.25 at 1x4096x4096 |"),
        ("tokens generate", "| llama, batch 8 | int4 | 2000 | 1000 | 2.00 |  |  | 1.10 (30.0 ms) |  |"),
        ("environment linears", "| abc1234 | A card | 1.0 | 16 |  |"),
    ],
)
def test_a_marked_table_is_rewritten_and_nothing_else(update, tmp_path, marker, last_row):
    result, page = update(marked(marker) * 2, FIGURES[:3], FIGURES[3:])
    assert result.exit_code == 0, result.output
    assert (page.count(f"Before.\n<!-- figures: {marker} -->\n\n|"), "stale" in page) == (2, False)
    assert page.count(f"{last_row}\n\n{END}\nAfter.\n") == 2, page
    assert update(page, FIGURES)[1] == page
    assert "int4, over theirs" in (tmp_path / "speedup.svg").read_text()


def elsewhere(**changes):
    return [replace(x, environment=ENVIRONMENT | changes) for x in FIGURES]


@pytest.mark.parametrize(
    ("page", "files", "cause"),
    [
        (marked("rows startup"), [FIGURES, elsewhere(gpu="Another")], "more than one card: A card in"),
        (marked("rows startup"), [FIGURES + elsewhere(commit="def5678")], "more than one commit: abc1234 in"),
        (marked("rows startup"), [elsewhere(commit=None)], "does not name its commit"),
        (marked("rows startup"), [elsewhere(commit="abc1234-dirty")], "uncommitted changes"),
        (marked("rows startup"), [FIGURES[-1:]], "no figures for the plot"),
        (marked("rows moe,bmm"), [FIGURES], "no figures for <!-- figures: rows moe,bmm -->"),
        (marked("pie startup"), [FIGURES], "not one of rows, layers"),
        (marked("shapes linears"), [FIGURES], "must name one of dense, int4"),
        (marked("rows startup").replace(END, "") + marked("rows startup"), [FIGURES], "each table needs a line"),
        ("No markers.", [FIGURES], "each table needs a line"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(update, tmp_path, page, files, cause):
    result, after = update(page, *files)
    assert (result.exit_code, after, (tmp_path / "speedup.svg").exists()) == (1, page, False)
    assert cause in result.output
