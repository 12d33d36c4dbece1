"""Runs the GPU tests and the headline benchmarks, in pieces that are each meant to take under ten minutes."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

import click

from cutlass_backend.cli.common import require_gpu
from cutlass_backend.errors import UnsupportedError

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build" / "measure"
DIRTY = "-dirty"
_PYTEST = "pytest --numprocesses auto --maxprocesses 8 --dist worksteal"
_LEAN = f"{_PYTEST} -k 'not stock'"  # stock kernels take minutes to build, so they are a piece of their own
_BENCH = "cutlass_backend bench"


def _sm90(*patterns: str) -> list[str]:
    return sorted(
        {str(path.relative_to(ROOT)) for each in patterns for path in ROOT.glob(f"tests/sm90/test_{each}.py")}
    )


_KERNEL_TESTS = _sm90("*kernels", "matrix", "block_scaled", "expressions", "batch_invariance")
_COMPILE_TESTS = _sm90("compile*", "fusion", "wrappers", "torch_hooks", "experts")
_OTHER_TESTS = [path for path in _sm90("*") if path not in _KERNEL_TESTS + _COMPILE_TESTS]
TESTS = {  # here and below, what follows `python -m`
    "test-kernels": f"{_LEAN} {shlex.join(_KERNEL_TESTS)}",
    "test-compile": f"{_LEAN} {shlex.join(_COMPILE_TESTS)}",
    "test-others": f"{_LEAN} {shlex.join(_OTHER_TESTS)}",
    "test-sm80": f"{_LEAN} tests/sm80",
    "test-stock": f"{_PYTEST} -k stock tests/sm90 tests/sm80",
}
_FORMATS = " ".join(f"--weights {each}" for each in ("int4", "bf16", "int8@1", "2:4@1", "w8a8-fp8@1"))
BENCHMARKS = {  # in an order in which later ones find many of their kernels in the cache
    "linears": f"{_BENCH} linears --rounds 9",
    "generate": f"{_BENCH} generate --model llama-3-8b {_FORMATS} --rounds 7",
    "package": f"{_BENCH} package --rounds 15",
    "moe": f"{_BENCH} moe --rounds 15",
    "generate-moe": f"{_BENCH} generate --model qwen3-30b-a3b --weights int4 --batch 1 --rounds 7",
    "startup": f"{_BENCH} startup generate-startup --batch 1",
    "fusion": f"{_BENCH} fusion gated norms diffusion fp8-linear --warm --rounds 15",
    "operands": f"{_BENCH} scaled-mm block-fp8 sparse-fp8 sparse-fp8-fast bmm --rounds 9",
    "tuning": f"{_BENCH} invariant untuned tuned --rounds 9",
    "models": f"{_BENCH} models --rounds 15",
    "more-startup": f"{_BENCH} eager-startup training-startup",
}
PIECES = TESTS | BENCHMARKS
_GROUPS = {"tests": TESTS, "benchmarks": BENCHMARKS}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*_GROUPS, *PIECES]), metavar="[PIECE]...")
@click.option("--list", "lists", is_flag=True, help="Show each piece's command and whether it has passed; run nothing.")
@click.option("--again", is_flag=True, help="Also run the pieces that have passed at this commit.")
@click.option("--commit", help="The checkout's commit, for a copy without .git. Default: ask git.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=RESULTS,
    help="The folder for each piece's log and figures. Default: build/measure.",
)
def measure(names: tuple[str, ...], lists: bool, again: bool, commit: str | None, out: Path) -> None:
    """Run pieces of the GPU tests and the headline benchmarks: by name, `tests`, `benchmarks`, or by default all.

    A piece that has passed at this commit is skipped, so the same command resumes a run that was cut off.
    """
    pieces = dict.fromkeys(piece for name in names or _GROUPS for piece in _GROUPS.get(name, [name]))
    commit = commit or _head()
    passed = [piece for piece in pieces if _has_passed(out / piece, commit)]
    if lists:
        for piece in pieces:
            click.echo(f"{piece:13} {'passed' if piece in passed else 'to run'}  python -m {PIECES[piece]}")
        return
    try:
        click.echo(f"{require_gpu()}, at {commit}")  # without one, the tests would pass by being skipped
        out.mkdir(parents=True, exist_ok=True)
    except (UnsupportedError, OSError) as error:
        raise click.ClickException(str(error)) from None
    failed = []
    for piece in pieces:
        if piece in passed and not again:
            click.echo(f"{piece} has passed already")
        elif not _run(out / piece, commit):
            failed.append(piece)
    if failed:
        raise click.ClickException(f"these pieces failed: {', '.join(failed)}")


def _head() -> str:
    """The commit, marked if anything but the manual differs from it."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        changes = git("status", "--porcelain", "--", ".", ":!docs", ":!README.md")
        return git("rev-parse", "--short=7", "HEAD") + DIRTY * bool(changes)
    except (OSError, subprocess.CalledProcessError):
        raise click.UsageError(f"git does not know the commit of {ROOT}; give it with --commit") from None


def _has_passed(stem: Path, commit: str) -> bool:
    """Never with uncommitted changes, since they may have been other ones then."""
    stamp = stem.with_suffix(".passed")
    return not commit.endswith(DIRTY) and stamp.is_file() and stamp.read_text() == commit


def _run(stem: Path, commit: str) -> bool:
    """Runs the piece of that name in place of any earlier run, and returns whether it passed."""
    stamp, figures, log = map(stem.with_suffix, (".passed", ".jsonl", ".log"))
    for path in (stamp, figures):
        path.unlink(missing_ok=True)
    command = [sys.executable, "-u", "-m", *shlex.split(PIECES[stem.name])]
    command += ["--json", str(figures), "--commit", commit] if stem.name in BENCHMARKS else []
    click.echo(f"{stem.name} is running, with its output in {log}")
    start = time.monotonic()
    with log.open("w") as output:
        status = subprocess.run(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, check=False).returncode
    if not status:
        stamp.write_text(commit)
    click.echo(f"{stem.name} {'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s")
    return not status


if __name__ == "__main__":
    measure()
